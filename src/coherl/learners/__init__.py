"""One file for each way to learn. `learner.py` has the interface through which a run knows them."""

from coherl.learners.learner import Learner
from coherl.learners.offline import OfflineLearner
from coherl.learners.online import OnlineLearner
from coherl.learners.parallel import ParallelLearner
from coherl.learners.rollouts import RolloutLearner
from coherl.settings import Settings


def learner_type(settings: Settings) -> type[Learner]:
    if settings.is_offline:
        return OfflineLearner
    if settings.online.rollouts:
        return RolloutLearner
    return ParallelLearner if settings.online.num_envs > 1 else OnlineLearner
