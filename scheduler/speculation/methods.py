"""The proposer of each method."""

from ..config import DraftModelConfig, NgramConfig, SchedulerConfig
from .draft_model import DraftModelProposer
from .ngram import NgramProposer
from .proposer import Proposer


def make_proposer(config: SchedulerConfig) -> Proposer | None:
    match method := config.speculation:
        case NgramConfig():
            return NgramProposer(config, method)
        case DraftModelConfig():
            return DraftModelProposer(config, method)
