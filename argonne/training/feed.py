"""Getting each step's rows to this rank, ahead of time and without the other replicas' rows."""

from collections.abc import Iterator

from argonne.batch import ReplicaBatch
from argonne.data.loader import BatchSource, Cursor, Dealt, Prefetcher, deal
from argonne.data.tokenizer import Tokenizer
from argonne.parallel.mesh import Mesh
from argonne.training.recipe import Recipe

StepBatch = tuple[ReplicaBatch, Cursor]  # and where the data stands after it


class Feed:
    """Every rank reads its own rows of a store. A stream is tokenized by rank 0 alone, which scatters the rows."""

    def __init__(self, data: BatchSource, tokenizer: Tokenizer, recipe: Recipe, mesh: Mesh) -> None:
        self._data = data
        self._tokenizer = tokenizer
        self._recipe = recipe
        self._mesh = mesh
        self._scatters = data.streaming and mesh.control.size > 1
        if self._scatters:
            self._control = mesh.control.for_another_thread()

    def start(self, cursor: Cursor | None) -> Prefetcher[StepBatch]:
        """Every rank must take as many batches, and then close the result before it exits."""
        return Prefetcher(self._batches(cursor), waits_on_close=self._scatters)

    def _batches(self, cursor: Cursor | None) -> Iterator[StepBatch]:
        recipe = self._recipe
        mesh = self._mesh
        steps = self._data.steps(self._tokenizer, recipe.block_size, recipe.batch_size, recipe.seed, cursor)

        def for_each_rank() -> Iterator[list[tuple[Dealt, Cursor]]]:
            for rows, after in steps:
                by_replica = [deal(rows, replica, mesh.dp) for replica in range(mesh.dp)]
                yield [(by_replica[mesh.dp_rank_of(rank)], after) for rank in range(mesh.control.size)]

        if self._scatters:
            own = self._control.scatter_items(for_each_rank())
        else:
            own = ((deal(rows, mesh.dp_rank, mesh.dp), after) for rows, after in steps)
        for dealt, after in own:
            batch = self._data.collate(dealt.sequences, recipe.block_size, self._tokenizer.end_id)
            yield ReplicaBatch(batch, recipe.batch_size, dealt.labelled), after
