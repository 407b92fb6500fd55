root: ${oc.env:PROJECT_ROOT,.}
data: ${paths.root}/data
logs: ${paths.root}/logs
output: ${hydra:runtime.output_dir}
