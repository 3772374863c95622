"""The algebra of backward passes: transforms that join with `<<` and `|`."""

from ._aggregate import Aggregate
from ._base import Composition, Conjunction, Transform
from ._bridge import differentiable
from ._differentiate import Grad, Jac
from ._distributed.all_gather import AllGather
from ._distributed.all_reduce import AllReduce
from ._ends import Accumulate, Diagonalize, Init
from ._errors import PathWarning, RequirementError
from ._leaves import leaf_tensors
from ._monitor import ConflictMonitor
from ._ordered_set import OrderedSet
from ._pullback import Pullback
from ._rescale import Clip, Normalize, Scale
from ._routing import Add, Select, Stack
from ._tap import Tap
from ._values import Gradients, Jacobians

__all__ = [
    "Accumulate",
    "Add",
    "Aggregate",
    "AllGather",
    "AllReduce",
    "Clip",
    "Composition",
    "ConflictMonitor",
    "Conjunction",
    "Diagonalize",
    "Grad",
    "Gradients",
    "Init",
    "Jac",
    "Jacobians",
    "Normalize",
    "OrderedSet",
    "PathWarning",
    "Pullback",
    "RequirementError",
    "Scale",
    "Select",
    "Stack",
    "Tap",
    "Transform",
    "differentiable",
    "leaf_tensors",
]
