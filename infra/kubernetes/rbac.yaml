apiVersion: v1
kind: ServiceAccount
metadata:
  name: lakemill-launcher
  namespace: lakemill
---
apiVersion: v1
kind: ServiceAccount
metadata:
  name: lakemill-node
  namespace: lakemill
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: lakemill-launcher
  namespace: lakemill
rules:
- apiGroups:
  - batch
  resources:
  - jobs
  verbs:
  - create
  - get
  - delete
- apiGroups:
  - ''
  resources:
  - services
  verbs:
  - create
  - patch
- apiGroups:
  - ''
  resources:
  - secrets
  verbs:
  - create
- apiGroups:
  - ''
  resources:
  - pods
  - events
  verbs:
  - list
- apiGroups:
  - ''
  resources:
  - pods/log
  verbs:
  - get
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: lakemill-launcher
  namespace: lakemill
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: Role
  name: lakemill-launcher
subjects:
- kind: ServiceAccount
  name: lakemill-launcher
  namespace: lakemill
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: lakemill-node
  namespace: lakemill
spec:
  podSelector:
    matchLabels:
      app.kubernetes.io/name: lakemill
      app.kubernetes.io/component: training
  policyTypes:
  - Ingress
  ingress:
  - from:
    - podSelector:
        matchLabels:
          app.kubernetes.io/name: lakemill
          app.kubernetes.io/component: training
