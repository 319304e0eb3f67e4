// A workgroup computes one tile of c, walking along the inner dimension a tile of a and b at a time.
{% import "ops/tiles/staging.wgsl" as staging with context %}
{% import "ops/tiles/matrix.wgsl" if unit else "ops/tiles/portable.wgsl" as inner with context %}
{% include "ops/matmul/operands.wgsl" %}
{{ inner.functions() }}
{% set a_packed, b_packed = (a | default(q)).packed, (b | default(q)).packed %}

var<workgroup> tiles: array<vec4u, {{ tiling.slots }}>;
const BAND = 8u;

{% macro fetch(depth) %}
{% set a_index = "%s + row, top / 8 + octet" if transpose_a else "top + row, %s / 8 + octet" %}
{% set b_index = "left + row, %s / 8 + octet" if transpose_b else "%s + row, left / 8 + octet" %}
{{ staging.fetch("next_a", tiling.a, "fetch_a(batch, " ~ a_index % depth ~ ")") }}
{{ staging.fetch("next_b", tiling.b, "fetch_b(batch, " ~ b_index % depth ~ ")") }}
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
  let start = layer % p.pieces * p.piece_depth;
  let steps = (min(p.piece_depth, p.k - start) + {{ tiling.depth - 1 }}) / {{ tiling.depth }};

{{ inner.declare("sums", tiling.sums) }}
{{ staging.registers("next_a", tiling.a, a_packed) }}
{{ staging.registers("next_b", tiling.b, b_packed) }}
{{ fetch("start") }}
  for (var turn = 0u; turn < steps; turn++) {
    let shift = turn % {{ tiling.stages }} * {{ tiling.b.end }};
{{ staging.stage("next_a", tiling.a, a_packed, "shift") }}
{{ staging.stage("next_b", tiling.b, b_packed, "shift") }}
    workgroupBarrier();
    let ahead = start + (turn + 1) * {{ tiling.depth }};
    if (turn + 1 < steps) {
{{ fetch("ahead") }}
    }
{{ inner.multiply("sums", tiling.sums, tiling.a, tiling.b, transpose_a, transpose_b, "shift") }}
{% if tiling.stages == 1 %}
    workgroupBarrier();
{% endif %}
  }
{% call inner.drain("sums", tiling.sums, tiling.scratch) %}finish(layer, top + row, left / 8 + octet, value);{% endcall %}
}
