"""The `Solution` that `exact` returns."""

from ..model.batches import Batches
from ..model.call import Call
from .conjugate import Conjugate
from .conjugate_loo import leave_one_out
from .conjugate_prediction import predict
from .prediction import Predictive
from .solution import LeaveOneOut


class ClosedForm(Conjugate):
    """A conjugate posterior with its exact predictions and leave-one-out values."""

    def predict(self, call: Call, batches: Batches | None = None) -> Predictive:
        return predict(self, call, batches)

    def leave_one_out(self, call: Call) -> LeaveOneOut:
        return leave_one_out(self, call)
