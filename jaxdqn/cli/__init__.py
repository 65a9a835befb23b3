"""The command line. Each command is a module with a function `run(config, given)`.

`given` has the names of the options that the command line, a flagfile or a recipe set.
"""
