"""Classes that are recognised without importing them: their package is optional, or importing it has effects."""

import sys
from dataclasses import dataclass


@dataclass(frozen=True)
class OptionalClass:
    """A class that is named by its module and name, so that it need not be imported."""

    module: str
    name: str

    def matches(self, value: object) -> bool:
        """Whether ``value`` is an instance of the class. Until its module is imported, nothing can be one."""
        return isinstance(value, getattr(sys.modules.get(self.module), self.name, ()))


BAMBI_MODEL = OptionalClass("bambi.models", "Model")
MARGINAL_SUM = OptionalClass("pymc_extras.model.marginal.distributions", "MarginalFiniteDiscreteRV")
KALMAN_FILTER = OptionalClass("pymc_extras.statespace.filters.distributions", "KalmanFilterRV")
STATIONARY_VAR = OptionalClass("pymc_extras.statespace.filters.distributions", "StationaryVARRV")
DIMS_RV = OptionalClass("pytensor.xtensor.vectorization", "XRV")
DIMS_TRANSPOSE = OptionalClass("pytensor.xtensor.shape", "Transpose")
DIMS_CIRCULAR = OptionalClass("pymc.dims.distributions.transforms", "CircularTransform")
