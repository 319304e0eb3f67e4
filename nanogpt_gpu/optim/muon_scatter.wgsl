// Moves each weight against its layer of the stack.
{% include "optim/muon_blocks.wgsl" %}
{% include "optim/descend.wgsl" %}

fn compute(group: u32, thread: u32) {
  if (load_orders(0).x == 0) { return; }
  let fans = vec2f(load_table(2 * (group / p.groups_each)).zw);
  let scale = sqrt(max(1, fans.y / fans.x));
  for (var turn = 0u; turn < {{ turns }} && in_stack(group, thread, turn); turn++) {
    let block = block_of(group, thread, turn);
    if (!block.exists.x) { continue; }
    var rows = mat4x4f({% for i in range(4) %}load_stack(block.in_stack[{{ i }}]), {% endfor %});
    if (block.tall) { rows = transpose(rows); }
{% for i in range(4) %}
    if (block.exists[{{ i }}]) { descend(block.in_weight[{{ i }}], rows[{{ i }}] * scale); }
{% endfor %}
  }
}
