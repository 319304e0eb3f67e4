fn compute(group: u32, thread: u32) {
  y_data[thread] = vec2u(pack2x16float(load_x(thread).xy), pack2x16float(load_x(thread).zw));
}
