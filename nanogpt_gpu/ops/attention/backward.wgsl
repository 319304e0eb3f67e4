// With P the probabilities, made again from the log-sum-exp, and delta = sum(dy y) for each query:
//   dS = P (dy v^T - delta),   dq = scale dS k,   dk = scale dS^T q,   dv = P^T dy.
// Role "queries" owns q and dy and streams k and v. Role "keys" is its mirror image, on transposed scores.
{% import "ops/tiles/staging.wgsl" as staging with context %}
{% import "ops/tiles/matrix.wgsl" if unit else "ops/tiles/portable.wgsl" as inner with context %}
{% from "ops/attention/scores.wgsl" import take_own_rows, compute_scores with context %}
{% include "ops/attention/heads.wgsl" %}
{% set owns_keys = role == "keys" %}
{% set own, streamed = (("k", "v"), ("q", "dy")) if owns_keys else (("q", "dy"), ("k", "v")) %}
{% set query_head = "head * p.share + turn / tiles_per_head" if owns_keys else "head" %}
{% set results = ("dk", "dv") if owns_keys else ("dq",) %}

{% if owns_keys %}
var<workgroup> statistics: array<mat2x4f, STREAMED / 4>;  // lse and delta of the streamed queries

fn statistics_of(head: u32, first: u32) -> mat2x4f {
  let at = head * p.queries + min(first + QUAD, vec4u(p.queries - 1));
  return mat2x4f({% for name in ("lse", "delta") %}vec4f({% for c in "xyzw" %}{{ name }}[at.{{ c }}], {% endfor %}), {% endfor %});
}
{% endif %}

fn dot_octets(a: Octet, b: Octet) -> f32 { return dot(a[0], b[0]) + dot(a[1], b[1]); }

// P after dropout, and dS, for four pairs of a query and a key.
fn differentiate(score: vec4f, dprobs: vec4f, row_lse: vec4f, row_delta: vec4f, visible: vec4<bool>, kept: vec4<bool>) -> mat2x4f {
  let probs = select(vec4f(), exp2(score * (p.scale * LOG2_E) - row_lse * LOG2_E), visible);
  let mask = select(vec4f(), vec4f({{ "p.keep_scale" if seed else "1" }}), kept);
  return mat2x4f(probs * mask, probs * (dprobs * mask - row_delta));
}

{# Streams tile number `turn`. Keys that several query heads share stream each of those heads in turn. #}
{% macro fetch(turn, condition=None) %}
  let next_head = {{ "head * p.share + %s / tiles_per_head" % turn if owns_keys else "head / p.share" }};
  let next_first = start + {{ turn }}{{ " % tiles_per_head" if owns_keys }} * STREAMED;
{% call(load) staging.fetch_if(condition) %}
{% for i in range(2) %}
{{ load("next%d" % i, tiling.streamed[i], "fetch_%s(next_head, next_first + row, octet)" % streamed[i], "Stored") }}
{% endfor %}
{% if owns_keys %}
  next_statistics = {{ "statistics_of(next_head, next_first + 4 * thread % STREAMED)" if load == staging.fetch else "mat2x4f()" }};
{% endif %}
{% endcall %}
{% endmacro %}

fn compute(group: u32, thread: u32) {
  // The blocks with the most to stream start first.
  let head = group % p.own_heads;
{% if owns_keys %}
  let top = group / p.own_heads * OWN;
  {% set hidden = "p.keys" if causal else "(p.keys + p.window - 1)" if windowed else None %}
  let start = {{ "(max(top + p.queries, %s) - %s) / STREAMED * STREAMED" % (hidden, hidden) if hidden else "0u" }};
  // Keys that no query sees still take one turn, which adds zeros.
  let end = {{ "min(max(top + OWN - 1 + p.window + p.queries, p.keys + 1) - p.keys, p.queries)" if windowed else "p.queries" }};
  let tiles_per_head = (end - start + STREAMED - 1) / STREAMED;
  let turns = tiles_per_head * p.share;
  var next_statistics: mat2x4f;
{% else %}
  let top = (p.groups - 1 - group) / p.own_heads * OWN;
  let start = {{ "first_key(top) / STREAMED * STREAMED" if windowed else "0u" }};
  let turns = (key_limit(top + OWN - 1) - start + STREAMED - 1) / STREAMED;
{% endif %}
  let own_row = top + thread % OWN;

{% for i in range(2) %}
{{ staging.registers("next%d" % i, tiling.streamed[i], q.packed) }}
{% endfor %}
  {
{{ fetch("0u") }}
  }
{% if not owns_keys %}
  let own_query = min(own_row, p.queries - 1);
  let own_lse = lse[head * p.queries + own_query];
  var own_delta = 0.0;
{% for octet in range(head_octets) %}
  own_delta += dot_octets(load_dy(result_at(head, own_query) + {{ octet }}), load_y(result_at(head, own_query) + {{ octet }}));
{% endfor %}
  if (thread < OWN && own_row < p.queries) { delta[head * p.queries + own_row] = own_delta; }
{% endif %}
{{ take_own_rows(own) }}
{% for name in results %}
{{ inner.declare("sum_" ~ name, tiling.result_sums) }}
{% endfor %}

  for (var turn = 0u; turn < turns; turn++) {
    let first = start + turn{{ " % tiles_per_head" if owns_keys }} * STREAMED;
{% for i in range(2) %}
{{ staging.stage("next%d" % i, tiling.streamed[i], q.packed) }}
{% endfor %}
{% if owns_keys %}
    if (thread < STREAMED / 4) { statistics[thread] = next_statistics; }
{% endif %}
{{ fetch("(turn + 1)", "turn + 1 < turns") }}
    workgroupBarrier();
{{ compute_scores(query_head if owns_keys else "head / p.share") }}

{% for slot in range(0, tiling.own_rows * tiling.streamed_rows // 8, threads) %}
    if (thread + {{ slot }} < OWN * STREAMED / 8) {
      let octet = thread / OWN + {{ slot // tiling.own_rows }};
{% for i in range(2) %}
      let scores{{ i }} = {{ tiling.scores[i].load("thread % OWN", "octet") }};
{% endfor %}
{% for half in range(2) %}
      let quad{{ half }} = first / 4 + 2 * octet + {{ half }};
      var kept{{ half }} = vec4(true);
{% if owns_keys %}
      let queries{{ half }} = 4 * quad{{ half }} + QUAD;
      var visible{{ half }} = within(quad{{ half }}, p.queries){{ " & (queries%d + p.keys >= vec4u(own_row + p.queries))" % half if causal }};
      var known{{ half }} = statistics[2 * octet + {{ half }}];
{% if seed %}
      kept{{ half }} = vec4({% for c in "xyzw" %}keeps_one(mask_key(), mask_row({{ query_head }}, queries{{ half }}.{{ c }}), own_row), {% endfor %});
{% endif %}
{% else %}
      var visible{{ half }} = within(quad{{ half }}, key_limit(own_row));
      var known{{ half }} = mat2x4f(vec4f(own_lse), vec4f(own_delta));
{% if seed %}
      kept{{ half }} = keeps_quad(mask_key(), mask_row(head, own_row) + quad{{ half }});
{% endif %}
{% endif %}
{% set pairs = ("4 * quad%d + QUAD, vec4u(own_row)" if owns_keys else "vec4u(own_row), 4 * quad%d + QUAD") % half %}
{% if windowed %}
      visible{{ half }} &= distances({{ pairs }}) < vec4u(p.window);
{% endif %}
{% if alibi %}
      // Raising the log-sum-exp is lowering the score.
      known{{ half }}[0] += alibi_bits({{ query_head }}, {{ pairs }}) / LOG2_E;
{% endif %}
      let both{{ half }} = differentiate(scores0[{{ half }}], scores1[{{ half }}], known{{ half }}[0], known{{ half }}[1], visible{{ half }}, kept{{ half }});
{% endfor %}
      {{ tiling.weights[0].store("Octet(both0[1], both1[1])", "thread % OWN", "octet") }}
{% if owns_keys %}
      {{ tiling.weights[1].store("Octet(both0[0], both1[0])", "thread % OWN", "octet") }}
{% endif %}
    }
{% endfor %}
    workgroupBarrier();
{% for name in results %}
{{ inner.multiply("sum_" ~ name, tiling.result_sums, tiling.weights[loop.index0], tiling.streamed[loop.index0], tiling.streamed_rows) }}
{% endfor %}
    workgroupBarrier();
  }

{% for name in results %}
{% call inner.drain("sum_" ~ name, tiling.result_sums, tiling.scratch) %}
  if (top + row < p.{{ role }} && octet < OCTETS) {
    store_{{ name }}({{ "key_at" if owns_keys else "query_at" }}(head, top + row) + octet, value{{ " * p.scale" if name != "dv" }});
  }
{% endcall %}
{% endfor %}
}
