"""What a rank remembers of each running sequence, so that plans need to carry only changes."""

from array import array

from workers.messages import Chunk, Decode, Draw, Forward, LateDraw


class Slots:
    """Each slot's page table and draw, from which it makes whole chunks again.

    A slot is never freed here. The leader gives it to another sequence, whose chunk overwrites it.
    """

    def __init__(self) -> None:
        self._kept: dict[int, tuple[array[int], Draw]] = {}
        """Pages are kept in arrays, which a batch copies without touching each number."""

    def chunks(self, forward: Forward) -> list[Chunk]:
        """A step's chunks, in the order of its outcomes. They are valid until the next step.

        A token that is still on the device is given as `~slot`, which is negative.
        """
        for chunk in forward.chunks:
            if chunk.draw and chunk.slot is not None:
                self._kept[chunk.slot] = array("q", chunk.pages), chunk.draw
        return [*map(self._chunk, forward.decodes), *forward.chunks]

    def drawing(self, late: LateDraw) -> Chunk:
        """The chunk whose draw was left for later, now with its draw and mask."""
        return self._chunk(Decode(late.slot, late.end - 1, None, mask=late.mask))

    def _chunk(self, decode: Decode) -> Chunk:
        pages, draw = self._kept[decode.slot]
        if decode.page is not None:
            pages.append(decode.page)
        return Chunk(
            decode.start,
            [~decode.slot if decode.token is None else decode.token],
            pages,
            None if decode.late else draw,
            mask=decode.mask,
            slot=decode.slot,
            late=decode.late,
        )
