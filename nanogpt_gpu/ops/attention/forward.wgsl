// A workgroup owns a block of queries and streams the keys past them, with an online softmax.
{% import "ops/tiles/staging.wgsl" as staging with context %}
{% import "ops/tiles/matrix.wgsl" if unit else "ops/tiles/portable.wgsl" as inner with context %}
{% include "ops/attention/heads.wgsl" %}
{{ inner.functions() }}
{% set scores, weights, quads = tiling.scores[0], tiling.weights[0], tiling.streamed_rows // 4 %}

// Weights are exp2(score - peak). A row's peak moves only when a score passes it by this much, which
// f16 still holds, because rescaling fragments means a trip through workgroup memory.
const HEADROOM = 12.0;
var<workgroup> factors: array<f32, OWN>;
var<workgroup> rescale_at: u32;

{% macro fetch(first) %}
{{ staging.fetch("next_k", tiling.streamed[0], "fetch_k(head / p.share, %s + row, octet)" % first) }}
{{ staging.fetch("next_v", tiling.streamed[1], "fetch_v(head / p.share, %s + row, octet)" % first) }}
{% endmacro %}

fn compute(group: u32, thread: u32) {
  let head = group % p.own_heads;
  let top = (p.groups - 1 - group) / p.own_heads * OWN;  // late queries see the most keys, so they start first
  let end = key_limit(top + OWN - 1);
  if (thread == 0) { rescale_at = 0; }

{{ staging.registers("own", tiling.own[0], q.packed) }}
{{ staging.registers("next_k", tiling.streamed[0], q.packed) }}
{{ staging.registers("next_v", tiling.streamed[1], q.packed) }}
{{ staging.fetch("own", tiling.own[0], "fetch_q(head, top + row, octet)") }}
{{ fetch("0") }}
{{ staging.stage("own", tiling.own[0], q.packed) }}
  workgroupBarrier();
{{ inner.hold("score", tiling.score_sums, tiling.own[0]) }}
{{ inner.declare("result", tiling.result_sums) }}

  // Each of the first threads does the softmax of one row.
  let query = top + thread;
  let limit = key_limit(query);
  var peak = LOWEST;
  var sum = 0.0;

  for (var first = 0u; first < end; first += STREAMED) {
    workgroupBarrier();
{{ staging.stage("next_k", tiling.streamed[0], q.packed) }}
{{ staging.stage("next_v", tiling.streamed[1], q.packed) }}
    workgroupBarrier();
    let ahead = first + STREAMED;
    if (ahead < end) {
{{ fetch("ahead") }}
    }
{{ inner.declare("score", tiling.score_sums) }}
{{ inner.multiply("score", tiling.score_sums, tiling.own[0], tiling.streamed[0], transpose_b=True, held=True) }}
{{ inner.spill("score", tiling.score_sums, scores) }}
    workgroupBarrier();

    if (thread < OWN) {
      let at = {{ scores.at("thread % OWN", "0u") }};
{% for j in range(quads) %}
      var s{{ j }} = {{ scores.quad("at", 0, 4 * j) }} * (p.scale * LOG2_E);
{% endfor %}
      if (ahead > key_limit(top)) {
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
      factors[thread] = factor;

      var added = vec4f();
{% for j in range(quads) %}
      s{{ j }} = exp2(s{{ j }} - peak);
      added += s{{ j }};
{% if seed %}
      s{{ j }} = select(vec4f(), s{{ j }}, keeps_quad(random_key(), mask_row(head, query) + first / 4 + {{ j }}));
{% endif %}
{% endfor %}
      sum = sum * factor + total(added);
      let to = {{ weights.at("thread % OWN", "0u") }};
{% for j in range(0, quads, 2) %}
{% if weights.packed %}
      tiles[to + {{ j // 2 }}] = vec4u(pack_in_range(s{{ j }}), pack_in_range(s{{ j + 1 }}));
{% else %}
      {{ weights.store("to + %d" % weights.offset(0, 4 * j), "Octet(s%d, s%d)" % (j, j + 1)) }}
{% endif %}
{% endfor %}
    }
    if (workgroupUniformLoad(&rescale_at) == first && first > 0) {
{{ inner.scale_rows("result", tiling.result_sums, tiling.scratch, "factors") }}
    }
{{ inner.multiply("result", tiling.result_sums, weights, tiling.streamed[1]) }}
  }

  workgroupBarrier();
  if (thread < OWN) {
    factors[thread] = {{ "p.keep_scale" if seed else "1" }} / sum;
    if (query < p.queries) { lse[head * p.queries + query] = (peak + log2(sum)) / LOG2_E; }
  }
  workgroupBarrier();
{% call inner.drain("result", tiling.result_sums, tiling.scratch) %}
  if (top + row < p.queries && octet < OCTETS) { store_y(result_at(head, top + row) + octet, value * factors[row]); }
{% endcall %}
}
