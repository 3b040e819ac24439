# Only raysegda's own pods and KubeRay's operator may reach Ray. kubectl port-forward still works.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: raysegda
spec:
  podSelector:
    matchLabels: {app: raysegda}
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector:
            matchLabels: {app: raysegda}
        # The operator has this label whether Helm or Kustomize installed it.
        - namespaceSelector: {}
          podSelector:
            matchLabels: {app.kubernetes.io/component: kuberay-operator}
