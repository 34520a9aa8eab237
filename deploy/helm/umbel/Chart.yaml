apiVersion: v2
name: umbel
description: A federated-learning coordinator for unmodified Flower clients
version: 0.1.0
appVersion: 0.1.0
kubeVersion: ">=1.25.0-0"
