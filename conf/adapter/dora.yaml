defaults:
  - lora
  - _self_

name: dora
