"""A card's tuning plan: the path that was fastest for each product."""

from ggplug.backend import TuningPlan
from ggplug_cuda._cards import Card
from ggplug_cuda._kernels import cache_folder, short_hash, sources_hash
from ggplug_cuda._settings import Path


def plan_for(card: Card) -> TuningPlan:
    gpu = f"{card.name}, sm_{card.architecture}, {card.multiprocessors} multiprocessors"
    file = cache_folder() / "plans" / f"{short_hash(gpu)}.json"
    return TuningPlan(file, gpu, sources_hash(), [path.value for path in Path])
