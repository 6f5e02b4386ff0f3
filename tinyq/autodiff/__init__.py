"""The autodiff core. Read function.py, tape.py and tensor.py, in that order."""

# Tensor and the ops behind its operators import each other; the cycle must be entered here.
from tinyq.autodiff import tensor as tensor
