"""Cost models: their stored form, their evaluation, and loading them."""

from perfcal_runtime.models.loading import load_model as load_model
from perfcal_runtime.models.model import Cost as Cost
from perfcal_runtime.models.model import Model as Model
from perfcal_runtime.models.model import Prediction as Prediction
