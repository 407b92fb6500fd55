name: auto
double_quant: true
