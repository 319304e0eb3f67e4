// A decoding step for one head: rotate the new query and key, store the key and value, and attend.
// With one query a tile would be almost empty, and three launches would cost more than their work.
{% from "ops/rows.wgsl" import across_lanes %}
{% from "ops/rotation.wgsl" import angles, rotation with context %}
{% include "ops/rms.wgsl" %}
{% include "ops/ids.wgsl" %}
{% if alibi %}
{% include "ops/attention/alibi.wgsl" %}
{% endif %}
{% if table %}
{{ angles("u32(past.x) + 1") }}
{{ rotation("q") }}
{{ rotation("k") }}
{% else %}
fn rotated_q(base: u32, quad: u32, position: u32) -> vec4f { return load_q(base + quad); }
fn rotated_k(base: u32, quad: u32, position: u32) -> vec4f { return load_k(base + quad); }
{% endif %}
{{ across_lanes(layout, "row_sum", "vec2f", "a + b") }}

// Each team of lanes covers a head's quads, and keeps an online softmax over its share of the keys.
const LANES = {{ layout.lanes }}u;
const TEAMS = THREADS / LANES;
const QUADS = {{ quads }}u;
const EACH = {{ each }}u;  // keys for a team in each round
var<workgroup> query: array<vec4f, LANES>;
var<workgroup> scores: array<f32, THREADS>;
var<workgroup> team_sums: array<vec4f, THREADS>;
var<workgroup> team_weights: array<vec2f, TEAMS>;  // a team's peak, and its sum of exp(score - peak)

fn compute(head: u32, thread: u32) {
  let team = thread / LANES;
  let lane = thread % LANES;
  let quad = min(lane, QUADS - 1);
  let position = min(u32(past.x), p.capacity - 1);
  let cached = head / p.share * p.capacity * QUADS;
  check_id(past.x, min(p.capacity, p.length));

  var new_query = select(vec4f(), rotated_q(head * QUADS, quad, position), lane < QUADS);
  var new_key = select(vec4f(), rotated_k(head / p.share * QUADS, quad, position), lane < QUADS);
  let new_value = load_v(head / p.share * QUADS + quad);
{% if normalize %}
  let squares = row_sum(vec2f(dot(new_query, new_query), dot(new_key, new_key)), thread);
  new_query *= inverse_rms(squares.x);
  new_key *= inverse_rms(squares.y);
{% endif %}
  if (team == 0) { query[lane] = new_query * p.scale; }
  if (team == 0 && lane < QUADS && head % p.share == 0) {
    store_keys(cached + position * QUADS + quad, new_key);
    store_values(cached + position * QUADS + quad, new_value);
  }
  workgroupBarrier();

  // The new key comes from registers, since another workgroup may be the one that stores it.
  var peak = row_sum(vec2f(dot(query[lane], new_key)), thread).x;
  var weight = f32(team == 0);
  var sum = new_value * weight;

  for (var first = {{ "max(position + 1, p.window) - p.window" if windowed else "0u" }}; first < position; first += TEAMS * EACH) {
    let key = min(first + thread, position - 1);
    var products = vec4f();
{% for i in range(quads) %}
    products += query[{{ i }}] * load_keys(cached + key * QUADS + {{ i }});
{% endfor %}
{% for i in range(each) %}
    let value{{ i }} = load_values(cached + min(first + {{ i }} * TEAMS + team, position - 1) * QUADS + quad);
{% endfor %}
    scores[thread] = select(LOWEST, total(products){{ " - alibi_slope(head) * f32(position - key)" if alibi }}, first + thread < position);
    workgroupBarrier();

    var higher = peak;
{% for i in range(each) %}
    higher = max(higher, scores[{{ i }} * TEAMS + team]);
{% endfor %}
    weight *= exp(peak - higher);
    sum *= exp(peak - higher);
    peak = higher;
{% for i in range(each) %}
    { let added = exp(scores[{{ i }} * TEAMS + team] - peak); weight += added; sum += added * value{{ i }}; }
{% endfor %}
    workgroupBarrier();
  }

  team_sums[thread] = sum;
  if (lane == 0) { team_weights[team] = vec2f(peak, weight); }
  workgroupBarrier();
  if (team > 0 || lane >= QUADS) { return; }
  for (var other = 1u; other < TEAMS; other++) {
    let higher = max(peak, team_weights[other].x);
    let scales = exp(vec2f(peak, team_weights[other].x) - higher);
    weight = weight * scales.x + team_weights[other].y * scales.y;
    sum = sum * scales.x + team_sums[other * LANES + lane] * scales.y;
    peak = higher;
  }
  store_y(head * QUADS + lane, sum / weight);
}
