{# What the forward and backward kernels share. A `head` counts through the batch and its heads. #}
{% import "ops/tiles/staging.wgsl" as staging with context %}
{% import "ops/tiles/matrix.wgsl" if unit else "ops/tiles/portable.wgsl" as inner with context %}
{% if seed %}
{% include "ops/mask.wgsl" %}
{% endif %}
{{ inner.prepare(tiling.own + tiling.streamed + tiling.scores, tiling.slots) }}
{% set ragged = tiling.result_sums.columns > 8 * head_octets %}
const OWN = {{ tiling.own_rows }}u;
const STREAMED = {{ tiling.streamed_rows }}u;
const OCTETS = {{ head_octets }}u;
const LOG2_E = 1.4426950408889634;  // scores are kept in bits, since exp2 is what the hardware has
alias Stored = {{ "vec4u" if q.packed else "Octet" }};

fn key_count() -> u32 { return {{ "min(u32(past.x) + p.queries, p.keys)" if past | default(None) else "p.keys" }}; }

// A query sees the keys before this one.
fn key_limit(query: u32) -> u32 {
{% if causal or windowed %}
  return min(query + {{ "1" if causal else "p.window" }} + key_count() - p.queries, key_count());
{% else %}
  return key_count();
{% endif %}
}

// And none before this one.
fn first_key(query: u32) -> u32 { return {{ "max(query + 1 + key_count() - p.queries, p.window) - p.window" if windowed else "0" }}; }

// How far apart four pairs stand.
fn distances(queries: vec4u, keys: vec4u) -> vec4u { return vec4u(abs(vec4i(queries + key_count() - p.queries - keys))); }

{% if alibi %}
{% include "ops/attention/alibi.wgsl" %}
fn alibi_bits(head: u32, queries: vec4u, keys: vec4u) -> vec4f { return alibi_slope(head) * LOG2_E * vec4f(distances(queries, keys)); }

{% endif %}
fn query_at(head: u32, row: u32) -> u32 { return (head * p.queries + row) * OCTETS; }
fn key_at(head: u32, row: u32) -> u32 { return (head * p.keys + row) * OCTETS; }
fn result_at(head: u32, row: u32) -> u32 {
  return {{ "((head / p.heads * p.queries + row) * p.heads + head % p.heads) * OCTETS" if merged else "query_at(head, row)" }};
}

// Past the last row a fetch repeats it. That does no harm, since those rows are masked or never stored.
{% for name, at, count in (("q", "query_at", "p.queries"), ("k", "key_at", "key_count()"), ("v", "key_at", "key_count()"), ("dy", "result_at", "p.queries")) %}
{% if name != "dy" or role != "forward" %}
fn fetch_{{ name }}(head: u32, row: u32, octet: u32) -> Stored {
  return raw_{{ name }}({{ at }}(head, min(row, {{ count }} - 1)) + {{ "min(octet, OCTETS - 1)" if ragged else "octet" }});
}
{% endif %}
{% endfor %}

{% if not tiling.streamed[0].slots %}
var<private> streaming: vec2u;  // the head, and its first row in this turn
{% for name in (("q", "dy") if role == "keys" else "kv") %}
fn direct{{ loop.index0 }}(row: u32, octet: u32) -> Octet {
  return {{ "unpack_octet" if q.packed }}(fetch_{{ name }}(streaming.x, streaming.y + row, octet));
}
{% endfor %}

{% endif %}
// The quad where a query's row of the dropout mask starts.
fn mask_row(head: u32, query: u32) -> u32 { return (head * p.queries + query) * (padded(key_count()) / 4); }
