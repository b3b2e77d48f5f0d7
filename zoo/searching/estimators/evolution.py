"""Single-path one-shot search (Guo et al., 2020): evolution over a supernet that trains on uniform routes."""

from random import Random

from zoo.searching.estimators.random_search import RandomSearch
from zoo.searching.space import Route

_MUTATED = 5  # A mutation redraws up to one gate in this many, or up to two.


class Evolution(RandomSearch):
    """Each step is a generation, whose `population` are crossings and mutations of the best routes so far."""

    def _propose(self, random: Random) -> Route:
        if not self.leaders:
            return super()._propose(random)
        first, second = (leader.route for leader in random.choices(self.leaders, k=2))
        if random.random() < 0.5:
            return {name: random.choice((first, second))[name] for name in first}
        free = [name for name in first if len(self.space.allowed(name)) > 1]
        count = min(len(free), random.randint(1, max(2, len(free) // _MUTATED)))
        return first | {name: random.choice(self.space.allowed(name)) for name in random.sample(free, count)}
