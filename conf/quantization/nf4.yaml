name: nf4
double_quant: true
