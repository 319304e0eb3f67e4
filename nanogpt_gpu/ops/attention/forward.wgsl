// A workgroup owns a block of queries and streams the keys past them, with an online softmax.
{% import "ops/tiles/staging.wgsl" as staging with context %}
{% import "ops/tiles/matrix.wgsl" if unit else "ops/tiles/portable.wgsl" as inner with context %}
{% from "ops/attention/scores.wgsl" import take_own_rows, compute_scores with context %}
{% include "ops/attention/heads.wgsl" %}
{% set quads = tiling.streamed_rows // 4 %}

// Weights are exp2(score - peak). A row's peak moves only when a score passes it by this much, which
// f16 still holds, because rescaling fragments means a trip through workgroup memory.
const HEADROOM = 14.0;
var<workgroup> factors: array<f32, OWN>;
var<workgroup> rescale_at: u32;

{% macro fetch(first, condition=None) %}
{% call(load) staging.fetch_if(condition) %}
{% for name in "kv" %}
{{ load("next_" ~ name, tiling.streamed[0], "fetch_%s(head / p.share, %s + row, octet)" % (name, first), "Stored") }}
{% endfor %}
{% endcall %}
{% endmacro %}

fn compute(group: u32, thread: u32) {
  let head = group % p.own_heads;
  let top = (p.groups - 1 - group) / p.own_heads * OWN;  // late queries see the most keys, so they start first
  let start = {{ "first_key(top) / STREAMED * STREAMED" if windowed else "0u" }};
  let end = key_limit(top + OWN - 1);
  if (thread == 0) { rescale_at = 0; }

{{ staging.registers("next_k", tiling.streamed[0], q.packed) }}
{{ staging.registers("next_v", tiling.streamed[1], q.packed) }}
{{ fetch("start") }}
{{ take_own_rows("q") }}
{{ inner.declare("result", tiling.result_sums) }}

  // Each of the first threads does the softmax of one row.
  let own_row = thread % OWN;
  let query = top + own_row;
  let limit = key_limit(query);
  var peak = LOWEST{{ " / 2" if windowed }};  // a window may hide all of a row's first tile, whose weights must be 0
  var sum = 0.0;

  for (var first = start; first < end; first += STREAMED) {
{{ staging.stage("next_k", tiling.streamed[0], q.packed) }}
{{ staging.stage("next_v", tiling.streamed[1], q.packed) }}
{{ fetch("first + STREAMED", "first + STREAMED < end") }}
    workgroupBarrier();
{{ compute_scores("head / p.share") }}

    {% for j in range(quads) %}var s{{ j }} = vec4f(); {% endfor %}

    if (thread < OWN) {
{% for j in range(quads) %}
      s{{ j }} = {{ tiling.scores[0].quad("own_row", "0u", 0, 4 * j) }} * (p.scale * LOG2_E);
{% if alibi %}
      s{{ j }} -= alibi_bits(head, vec4u(query), first + {{ 4 * j }} + QUAD);
{% endif %}
{% endfor %}
{% if windowed %}
      if (first < first_key(top + OWN - 1)) {
{% for j in range(quads) %}
        s{{ j }} = select(s{{ j }}, vec4f(LOWEST), within(first / 4 + {{ j }}, first_key(query)));
{% endfor %}
      }
{% endif %}
      if (first + STREAMED > key_limit(top)) {
{% for j in range(quads) %}
        s{{ j }} = select(vec4f(LOWEST), s{{ j }}, within(first / 4 + {{ j }}, limit));
{% endfor %}
      }
      var highest = s0;
{% for j in range(1, quads) %}
      highest = max(highest, s{{ j }});
{% endfor %}
      var factor = 1.0;
      if (largest(highest) > peak + HEADROOM) {
        factor = exp2(peak - largest(highest));
        peak = largest(highest);
        rescale_at = first;
      }
      factors[own_row] = factor;
      sum *= factor;
    }
    if (workgroupUniformLoad(&rescale_at) == first && first > start) {
{{ inner.scale_rows("result", tiling.result_sums, tiling.rescaling_scratch, "factors") }}
    }

    if (thread < OWN) {
      var added = vec4f();
{% for j in range(quads) %}
      s{{ j }} = exp2(s{{ j }} - peak);
      added += s{{ j }};
{% if seed %}
      s{{ j }} = select(vec4f(), s{{ j }}, keeps_quad(mask_key(), mask_row(head, query) + first / 4 + {{ j }}));
{% endif %}
{% endfor %}
      sum += total(added);
{% for j in range(0, quads, 2) %}
      {{ tiling.weights[0].store("Octet(s%d, s%d)" % (j, j + 1), "own_row", "%du" % (j // 2)) }}
{% endfor %}
    }
    workgroupBarrier();
{{ inner.multiply("result", tiling.result_sums, tiling.weights[0], tiling.streamed[1], tiling.streamed_rows) }}
    workgroupBarrier();
  }

  if (thread < OWN) {
    factors[own_row] = {{ "p.keep_scale" if seed else "1" }} / sum;
    if (query < p.queries) { lse[head * p.queries + query] = (peak + log2(sum)) / LOG2_E; }
  }
  workgroupBarrier();
{% call inner.drain("result", tiling.result_sums, tiling.scratch) %}
  if (top + row < p.queries && octet < OCTETS) { store_y(result_at(head, top + row) + octet, value * factors[row]); }
{% endcall %}
}
