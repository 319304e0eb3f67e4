// Scales each direction to unit Frobenius norm, and lays it in the stack.
{% from "ops/rows.wgsl" import across_lanes %}
{% include "optim/muon_blocks.wgsl" %}
{{ across_lanes(layout, "sum_all", "f32", "a + b") }}

fn compute(group: u32, thread: u32) {
  let place = vec4u(load_table(2 * (group / p.groups_each)));
  var sum = 0.0;
  for (var i = thread; i < place.y; i += THREADS) { sum += squares[place.x + i]; }
  let scale = 1 / (sqrt(sum_all(sum, thread)) + 1e-12);

  for (var turn = 0u; turn < {{ turns }} && in_stack(group, thread, turn); turn++) {
    let block = block_of(group, thread, turn);
    var rows = mat4x4f();
{% for i in range(4) %}
    if (block.exists[{{ i }}]) { rows[{{ i }}] = load_gradients(block.in_weight[{{ i }}]) * scale; }
{% endfor %}
    if (block.tall) { rows = transpose(rows); }
{% for i in range(4) %}
    store_stack(block.in_stack[{{ i }}], rows[{{ i }}]);
{% endfor %}
  }
}
