{# A tile comes in two steps, `fetch` into registers and `stage` into workgroup memory, so that the
   next tile's loads are in flight while this one is multiplied. A fetch has no branch, which would
   make it wait for its loads: past an edge it repeats the last row, and `stage` can zero that. #}

{% macro registers(name, rows, tile, packed) %}
{% for i in range(0, rows * tile.octets, threads) %}
  var {{ name }}_{{ loop.index0 }}: {{ "vec4u" if packed else "Octet" }};
{% endfor %}
{% endmacro %}

{# Runs the body for each of this thread's octets of `rows` rows, at `row` and `octet`. The body is
   also told its number, and how far below `base_row` it is known to lie. #}
{% macro each_octet(rows, tile, guarded=True) %}
{% for first in range(0, rows * tile.octets, threads) %}
{% set regular = threads % tile.octets == 0 %}
{% set down = first // tile.octets if regular else 0 %}
  {{ "if (thread < %d) " % (rows * tile.octets - first) if guarded and first + threads > rows * tile.octets }}{
    let base_row = (thread + {{ 0 if regular else first }}) / {{ tile.octets }};
    let octet = (thread + {{ 0 if regular else first }}) % {{ tile.octets }};
    let row = base_row + {{ down }};
    {{ caller(loop.index0, down) }}
  }
{% endfor %}
{% endmacro %}

{# `source` and `inside` are expressions of `row` and `octet`. #}
{% macro fetch(name, rows, tile, source) %}
{% call(i, _) each_octet(rows, tile, guarded=False) %}{{ name }}_{{ i }} = {{ source }};{% endcall %}
{% endmacro %}

{% macro stage(name, rows, tile, packed, inside=None, shift="0") %}
{% call(i, down) each_octet(rows, tile) %}
{% set stored = "%s_%d" % (name, i) %}
{% if not inside %}
    let kept = {{ stored }};
{% elif packed %}
    let kept = select(vec4u(), {{ stored }}, {{ inside }});
{% else %}
    let kept = Octet(select(vec4f(), {{ stored }}[0], {{ inside }}), select(vec4f(), {{ stored }}[1], {{ inside }}));
{% endif %}
{% if packed and tile.packed %}
    {{ tile.slot("base_row + " ~ shift, "octet", down) }} = kept;
{% else %}
    let value = {{ "unpack_octet" if packed }}(kept);
    {{ tile.store("value", "base_row + " ~ shift, "octet", down) }}
{% endif %}
{% endcall %}
{% endmacro %}
