"""How a request's rows are cut into tiles, and which tile, head and split an item stands for."""

from dataclasses import dataclass

from attnc.codegen.ir.expressions import LENGTH
from attnc.codegen.ir.statements import Function
from attnc.codegen.work.machine import MOST, TILE_ROWS, tall_workers
from attnc.codegen.work.requests import token_count
from attnc.codegen.work.terms import Term, divide_up, flag, integer, least, rule, term, where
from attnc.dsl.ir import INT_MAX, Variant


@dataclass(frozen=True)
class Tiles:
    variant: Variant
    # Whether heads with enough tokens do not share tiles: they skip, or score, keys differently.
    heads_apart: bool

    def count(self, tokens: Term, rows: Term) -> Term:
        """For one KV head."""
        group = self.variant.group
        if self.variant.keys:  # each token lists its own keys, so a tile holds one token's heads
            count = tokens * divide_up(group, rows)
        else:
            apart = divide_up(tokens, rows) * group
            count = where(self._apart(tokens, rows), apart, divide_up(tokens * group, rows))
        return count.within(0, MOST // self.variant.kv_heads)

    def most(self, tokens: Term, requests: Term, rows: Term) -> Term:
        """For one KV head, however so many requests share the tokens."""
        group = self.variant.group
        if self.variant.keys:
            return self.count(tokens, rows)
        ragged = least(requests, tokens) * (group if self.heads_apart else 1)
        return where(requests > 0, least((tokens * group // rows).plus(ragged), tokens * group), 0)

    def _apart(self, tokens: Term, rows: Term) -> Term:
        return (tokens >= 2 * rows) & self.heads_apart

    def of_listing(self) -> Function:
        tiles = self.count(token_count(self.variant, "listed_tokens"), TILE_ROWS)
        return rule("tile_count", "The tiles of some tokens, for one KV head.", tiles=tiles)

    def item(self) -> Function:
        variant, group = self.variant, self.variant.group
        index, tiles = integer("index", LENGTH), integer("tiles", (1, MOST // variant.kv_heads))
        skipped, tokens = (token_count(variant, f"{x}_tokens") for x in ("skipped", "listed"))
        splits = integer("listed_splits", (1, INT_MAX))

        # A long prompt goes a few KV heads at a time, so that the keys in use stay in the cache.
        together, heads = term(variant.kv_heads), variant.kv_heads
        while heads % 2 == 0:
            fills = (tiles > 1) & (heads * tiles >= 4 * tall_workers)
            together, heads = where(fills, heads // 2, together), heads // 2
        turn, rest = index // together % tiles, index // together // tiles
        all_heads = together.equals(variant.kv_heads)
        g = where(all_heads, 0, rest // splits * together) + index % together
        tile = where(flag("heavy_first"), turn, tiles - 1 - turn).within(0, MOST)

        if variant.keys:
            of_token = divide_up(group, TILE_ROWS)
            head = (tile % of_token * TILE_ROWS).within(0, group)
            first, rows = (tile // of_token * group).within(0, MOST) + head, group - head
        else:
            apart, packed = self._apart(tokens, TILE_ROWS), (tile * TILE_ROWS).within(0, MOST)
            token = (tile // group * TILE_ROWS).within(*tokens.value.range)
            first = where(apart, token * group + tile % group, packed)
            rows = where(apart, tokens - token, tokens * group - packed)
        steps = {"row_step": where(apart, group, 1)} if self.heads_apart else {}
        return rule(
            "item",
            "An item of a listing. Its rows count a request's tokens, then the KV head's heads.",
            g=g.within(0, variant.kv_heads - 1),
            first_row=(skipped * group + first).within(0, MOST),
            rows=least(rows, TILE_ROWS),
            **steps,
            split=(integer("first_split", LENGTH) + where(all_heads, rest, rest % splits)).within(
                *LENGTH
            ),
        )
