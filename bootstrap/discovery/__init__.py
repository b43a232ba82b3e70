"""Discovery, which finds workers among the pods of a Kubernetes cluster."""
