"""The methods. Each is a constructor and an objective on top of `Method`."""

from ssl_framework.methods.amdim import AMDIM
from ssl_framework.methods.byol import BYOL
from ssl_framework.methods.classifier import Classifier
from ssl_framework.methods.fine_tune import FineTune
from ssl_framework.methods.linear_eval import LinearEval
from ssl_framework.methods.method import Method
from ssl_framework.methods.moco import MoCo
from ssl_framework.methods.relic import ReLIC
from ssl_framework.methods.simclr import SimCLR

__all__ = ["AMDIM", "BYOL", "Classifier", "FineTune", "LinearEval", "Method", "MoCo", "ReLIC", "SimCLR"]
