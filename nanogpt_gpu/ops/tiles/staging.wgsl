{# A tile comes in two steps, `fetch` into registers and `stage` into workgroup memory, so that the
   next tile's loads are in flight while this one is multiplied. A load has no test of its own, which
   would make it wait: past an edge it repeats the last row, and `stage` can zero that. #}

{% macro registers(name, tile, packed) %}
{% for i in range(0, tile.rows * tile.octets, threads) %}
  var {{ name }}_{{ loop.index0 }}: {{ "vec4u" if packed else "Octet" }};
{% endfor %}
{% endmacro %}

{# Runs the body for each of this thread's octets of the tile, at `row` and `octet`. The body is
   also told its number, and how far below `base_row` it is known to lie. #}
{% macro each_octet(tile, guarded=True) %}
{% for first in range(0, tile.rows * tile.octets, threads) %}
{% set regular = threads % tile.octets == 0 %}
{% set down = first // tile.octets if regular else 0 %}
  {{ "if (thread < %d) " % (tile.rows * tile.octets - first) if guarded and first + threads > tile.rows * tile.octets }}{
{% if tile.packed and tile.octets == 4 and threads % 32 == 0 and tile.rows % 8 == 0 %}
    // Eight threads store together. In rows four apart, they touch eight different banks.
    let base_row = (thread / 32 * 8) | (thread / 4 % 2 * 4) | (thread / 8 % 4);
{% else %}
    let base_row = (thread + {{ 0 if regular else first }}) / {{ tile.octets }};
{% endif %}
    let octet = (thread + {{ 0 if regular else first }}) % {{ tile.octets }};
    let row = base_row + {{ down }};
    {{ caller(loop.index0, down) }}
  }
{% endfor %}
{% endmacro %}

{# `source` and `inside` are expressions of `row` and `octet`. #}
{% macro fetch(name, tile, source, type=None) %}
{% call(i, _) each_octet(tile, guarded=False) %}{{ name }}_{{ i }} = {{ source }};{% endcall %}
{% endmacro %}

{% macro clear(name, tile, source, type) %}{{ fetch(name, tile, type ~ "()") }}{% endmacro %}

{# The body lists fetches, through the macro that it is given. The branch keeps compilers from sinking
   the loads to the end of the loop, and setting the registers on both sides spares them a copy. #}
{% macro fetch_if(condition) %}
{% if condition %}
    if ({{ condition }}) {
{{ caller(fetch) }}
    } else {
{{ caller(clear) }}
    }
{% else %}
{{ caller(fetch) }}
{% endif %}
{% endmacro %}

{# Declares `count` values of the kernel's type `Early`, which the body sets with `load(number, source)`.
   `can_load()` is always true, but it keeps each load from sinking to its use and being waited for there. #}
{% macro fetch_early(name, count) %}
{% macro load(n, source) %}{{ name }}_{{ n }} = {{ source }};{% endmacro %}
  {% for n in range(count) %}var {{ name }}_{{ n }} = Early(); {% endfor %}

  if (can_load()) {
{{ caller(load) }}
  }
{% endmacro %}

{% macro stage(name, tile, packed, inside=None) %}
{% call(i, down) each_octet(tile) %}
{% set stored = "%s_%d" % (name, i) %}
{% if not inside %}
    let kept = {{ stored }};
{% elif packed %}
    let kept = select(vec4u(), {{ stored }}, {{ inside }});
{% else %}
    let kept = Octet(select(vec4f(), {{ stored }}[0], {{ inside }}), select(vec4f(), {{ stored }}[1], {{ inside }}));
{% endif %}
{% if packed and tile.packed %}
    {{ tile.slot("base_row", "octet", down) }} = kept;
{% else %}
    let value = {{ "unpack_octet" if packed }}(kept);
    {{ tile.store("value", "base_row", "octet", down) }}
{% endif %}
{% endcall %}
{% endmacro %}
