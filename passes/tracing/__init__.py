"""While Dynamo traces: keep floats symbolic, and record their arithmetic on a tape."""
