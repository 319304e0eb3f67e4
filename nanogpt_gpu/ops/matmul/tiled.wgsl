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
{% macro fetch(depth) %}
{% for name, tile, _, place in operands %}
{{ staging.fetch("next_" ~ name, tile.rows // tiling.stages, tile, "fetch_%s(batch, %s)" % (name, place % depth)) }}
{% endfor %}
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
  let last = min(start + p.piece_turns, p.turns) - 1;

{{ inner.declare("sums", tiling.sums) }}
{% for name, tile, packed, _ in operands %}
{{ staging.registers("next_" ~ name, tile.rows // tiling.stages, tile, packed) }}
{% endfor %}
{{ fetch("start * DEPTH") }}
  for (var turn = start; turn <= last; turn++) {
{% for name, tile, packed, place in operands %}
    let shift_{{ name }} = turn % {{ tiling.stages }} * {{ tile.rows // tiling.stages }};
{% set inside = None if whole else "inside_%s(%s)" % (name, place % "turn * DEPTH") %}
{{ staging.stage("next_" ~ name, tile.rows // tiling.stages, tile, packed, inside, "shift_" ~ name) }}
{% endfor %}
{{ fetch("min(turn + 1, last) * DEPTH") }}
    workgroupBarrier();
{{ inner.multiply("sums", tiling.sums, tiling.a, tiling.b, tiling.depth, transpose_a, transpose_b, ("shift_a", "shift_b")) }}
{% if tiling.stages == 1 %}
    workgroupBarrier();
{% endif %}
  }
{% call inner.drain("sums", tiling.sums, tiling.scratch, "fetch_early(layer, top + row, left / 8 + octet)") %}
  finish(layer, top + row, left / 8 + octet, value, early);
{% endcall %}
}
