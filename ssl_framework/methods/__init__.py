"""The methods. Each is a constructor and an objective on top of `Method`."""

from ssl_framework.methods.amdim import AMDIM
from ssl_framework.methods.barlow_twins import BarlowTwins
from ssl_framework.methods.bigbigan import BigBiGAN
from ssl_framework.methods.byol import BYOL
from ssl_framework.methods.classifier import Classifier
from ssl_framework.methods.cmc import CMC
from ssl_framework.methods.colorization import Colorization
from ssl_framework.methods.cpc import CPC
from ssl_framework.methods.curl import CURL
from ssl_framework.methods.denoising import Denoising
from ssl_framework.methods.dino import DINO
from ssl_framework.methods.dinov2 import DINOv2
from ssl_framework.methods.distillation import Distillation
from ssl_framework.methods.fine_tune import FineTune
from ssl_framework.methods.ibot import IBOT
from ssl_framework.methods.ijepa import IJEPA
from ssl_framework.methods.infomin import InfoMin
from ssl_framework.methods.inpainting import Inpainting
from ssl_framework.methods.insdis import InsDis
from ssl_framework.methods.jigsaw import Jigsaw
from ssl_framework.methods.lejepa import LeJEPA
from ssl_framework.methods.linear_eval import LinearEval
from ssl_framework.methods.mae import MAE
from ssl_framework.methods.method import Method
from ssl_framework.methods.moco import MoCo
from ssl_framework.methods.moco_v3 import MoCoV3
from ssl_framework.methods.nnclr import NNCLR
from ssl_framework.methods.pirl import PIRL
from ssl_framework.methods.relic import ReLIC
from ssl_framework.methods.rotnet import RotNet
from ssl_framework.methods.simclr import SimCLR
from ssl_framework.methods.simsiam import SimSiam
from ssl_framework.methods.supervised import Supervised
from ssl_framework.methods.swav import SwAV
from ssl_framework.methods.vicreg import VICReg

__all__ = [
    "AMDIM",
    "BYOL",
    "CMC",
    "CPC",
    "CURL",
    "DINO",
    "IBOT",
    "IJEPA",
    "MAE",
    "NNCLR",
    "PIRL",
    "BarlowTwins",
    "BigBiGAN",
    "Classifier",
    "Colorization",
    "DINOv2",
    "Denoising",
    "Distillation",
    "FineTune",
    "InfoMin",
    "Inpainting",
    "InsDis",
    "Jigsaw",
    "LeJEPA",
    "LinearEval",
    "Method",
    "MoCo",
    "MoCoV3",
    "ReLIC",
    "RotNet",
    "SimCLR",
    "SimSiam",
    "Supervised",
    "SwAV",
    "VICReg",
]
