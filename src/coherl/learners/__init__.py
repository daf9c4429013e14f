"""One file for each way to learn. `learner.py` has the interface through which a run knows them."""

from coherl.learners.learner import Learner
from coherl.learners.offline import OfflineLearner
from coherl.learners.online import OnlineLearner
from coherl.settings import Settings


def learner_type(settings: Settings) -> type[Learner]:
    return OfflineLearner if settings.is_offline else OnlineLearner
