"""Short names for the PyTensor and PyMC types that annotations use."""

from pymc import Model
from pymc.logprob.transforms import Transform
from pytensor.graph.basic import Apply as Node
from pytensor.graph.basic import Variable
from pytensor.graph.op import Op

__all__ = ["Model", "Node", "Op", "Transform", "Variable"]
