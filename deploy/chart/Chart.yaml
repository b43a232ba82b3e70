apiVersion: v2
name: pdgate
description: Routers, registries and workers for LLM serving with separate prefill and decode
type: application
version: 0.2.0
appVersion: 0.2.0
kubeVersion: ">=1.30.0-0"
