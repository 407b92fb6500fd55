path: databricks/databricks-dolly-15k
