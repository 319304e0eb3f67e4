{# Splits `row` into coordinates c0, c1, ... over `count` axes of sizes p.size0, p.size1, ... #}
{% macro coordinates(row, count) %}
  var rest = {{ row }};
{% for axis in range(count - 1, 0, -1) %}
  let c{{ axis }} = rest % p.size{{ axis }};
  rest /= p.size{{ axis }};
{% endfor %}
  let c0 = rest;
{% endmacro %}

{% macro offset(stride, count) -%}
0u{% for axis in range(count) %} + c{{ axis }} * p.{{ stride }}{{ axis }}{% endfor %}
{%- endmacro %}
