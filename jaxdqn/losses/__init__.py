"""Loss functions, as pure functions of arrays. Names carry time: `q_tm1` precedes `r_t`."""

from jaxdqn.losses.q_learning import td_error

__all__ = ["td_error"]
