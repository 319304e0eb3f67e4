// Two subgroups each multiply a pair of fragments, by the same steps as the tile kernels.
{% set a_size = unit.m * unit.k // 8 %}
{% set b_size = unit.k * unit.n // 8 %}
{% set c_size = unit.m * unit.n // 4 %}
var<workgroup> tiles: array<vec4u, {{ 2 * (a_size + b_size + c_size) }}>;

fn compute(group: u32, thread: u32) {
  let lane = thread % {{ unit.lanes }};
  let subgroup = thread / {{ unit.lanes }};
  let a_at = subgroup * {{ a_size + b_size + c_size }};
  let b_at = a_at + {{ a_size }};
  let c_at = b_at + {{ b_size }};
  for (var i = lane; i < {{ a_size }}; i += {{ unit.lanes }}) { tiles[a_at + i] = raw_a(subgroup * {{ a_size }} + i); }
  for (var i = lane; i < {{ b_size }}; i += {{ unit.lanes }}) { tiles[b_at + i] = raw_b(i); }
  workgroupBarrier();
  let left = subgroupMatrixLoad<subgroup_matrix_left<f16, {{ unit.k }}, {{ unit.m }}>, row_major>(&tiles, a_at, {{ unit.k // 8 }}u);
  let right = subgroupMatrixLoad<subgroup_matrix_right<f16, {{ unit.n }}, {{ unit.k }}>, col_major>(&tiles, b_at, {{ unit.k // 8 }}u);
  let zero = subgroup_matrix_result<f32, {{ unit.n }}, {{ unit.m }}>();
  subgroupMatrixStore<row_major>(&tiles, c_at, subgroupMatrixMultiplyAccumulate(left, right, zero), {{ unit.n // 4 }}u);
  workgroupBarrier();
  for (var i = lane; i < {{ c_size // 2 }}; i += {{ unit.lanes }}) {
    let octet = Octet(bitcast<vec4f>(tiles[c_at + 2 * i]), bitcast<vec4f>(tiles[c_at + 2 * i + 1]));
    store_c(subgroup * {{ c_size // 2 }} + i, octet);
  }
}
