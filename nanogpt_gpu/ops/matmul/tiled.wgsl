// A workgroup computes one tile of c, walking along the inner dimension a tile of a and b at a time.
{% import "ops/tiles/staging.wgsl" as staging with context %}
{% import "ops/tiles/matrix.wgsl" if unit else "ops/tiles/portable.wgsl" as inner with context %}
{% include "ops/matmul/operands.wgsl" %}
{{ inner.prepare((tiling.a, tiling.b), tiling.slots) }}
const BAND = 8u;
const DEPTH = {{ tiling.depth }}u;

{# Each operand: its name, its tile, whether it is packed, and where an octet of the tile lies in it. #}
{% set operands = (
  ("a", tiling.a, (a | default(q)).packed, "%s + row, top / 8 + octet" if transpose_a else "top + row, %s / 8 + octet"),
  ("b", tiling.b, (b | default(q)).packed, "left + row, %s / 8 + octet" if transpose_b else "%s + row, left / 8 + octet"),
) %}
{% macro fetch(turn, condition=None) %}
{% call(load) staging.fetch_if(condition) %}
{% for name, tile, _, place in operands %}
{{ load("next_" ~ name, tile, "fetch_%s(batch, %s)" % (name, place % (turn ~ " * DEPTH")), "Stored_" ~ name) }}
{% endfor %}
{% endcall %}
{% endmacro %}

fn compute(group: u32, thread: u32) {
  // Tiles go column by column through bands of rows, so those that run together share cached operands.
  let layer = group / (p.down * p.across);
  let tile = group % (p.down * p.across);
  let band = tile / (BAND * p.across) * BAND;
  let band_height = min(BAND, p.down - band);
  let top = (band + (tile - band * p.across) % band_height) * {{ tiling.sums.rows }};
  let left = (tile - band * p.across) / band_height * {{ tiling.sums.columns }};
  let batch = layer / p.pieces;
  let start = layer % p.pieces * p.piece_turns;
  let end = min(start + p.piece_turns, p.turns);

{{ inner.declare("sums", tiling.sums) }}
{% for name, tile, packed, _ in operands %}
{{ staging.registers("next_" ~ name, tile, packed) }}
{% endfor %}
{{ fetch("start") }}
  for (var turn = start; turn < end; turn++) {
{% for name, tile, packed, place in operands %}
{{ staging.stage("next_" ~ name, tile, packed, None if whole else "inside_%s(%s)" % (name, place % "turn * DEPTH")) }}
{% endfor %}
{{ fetch("(turn + 1)", "turn + 1 < end") }}
    workgroupBarrier();
{{ inner.multiply("sums", tiling.sums, tiling.a, tiling.b, tiling.depth, transpose_a, transpose_b) }}
    workgroupBarrier();
  }
{% set early = "fetch_early(layer, top + row, left / 8 + octet)" if saved or addend or bias_by_row else None %}
{% call inner.drain("sums", tiling.sums, tiling.scratch, early) %}
  finish(layer, top + row, left / 8 + octet, value, {{ "early" if early else "Early()" }});
{% endcall %}
}
