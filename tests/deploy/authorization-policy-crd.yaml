# The part of Istio's AuthorizationPolicy that the chart may use, written from Istio's reference.
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: authorizationpolicies.security.istio.io
spec:
  group: security.istio.io
  scope: Namespaced
  names: {kind: AuthorizationPolicy, plural: authorizationpolicies}
  versions:
    - name: v1beta1
      served: true
      storage: true
      schema:
        openAPIV3Schema:
          type: object
          properties:
            spec:
              type: object
              properties:
                action: {type: string, enum: [ALLOW, DENY]}
                selector:
                  type: object
                  properties:
                    matchLabels: {type: object, additionalProperties: {type: string}}
                rules:
                  type: array
                  items:
                    type: object
                    properties:
                      to:
                        type: array
                        items:
                          type: object
                          properties:
                            operation:
                              type: object
                              properties:
                                ports: &texts {type: array, items: {type: string}}
                      from:
                        type: array
                        items:
                          type: object
                          properties:
                            source:
                              type: object
                              properties: {namespaces: *texts, principals: *texts}
