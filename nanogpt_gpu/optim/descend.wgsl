// Decays quad `i` of a segment's weights, takes a step against `direction`, and renews the packed copy.
fn descend(i: u32, direction: vec4f) {
  let setting = load_rates(i / THREADS * 2);
  let rate = setting.x * load_orders(0).y;
  let value = load_values(i) * (1 - rate * setting.y) - rate * direction;
  store_values(i, value);
{% if halves %}
  store_halves(i, value);
{% endif %}
}
