"""The options, in groups. Each is a base class of `Config`, whose docstring is its title."""
