# `lakemill serve`, following the champion. docs/serving.md says how to make the three things that this needs:
#   an image with lakemill[serving], the ConfigMap `lakemill-config` and the Secret `lakemill-serving`.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: lakemill-serving
  labels: &labels
    app.kubernetes.io/name: lakemill
    app.kubernetes.io/component: serving
spec:
  # Each replica follows the registry by itself, but a push of weights reaches only one.
  replicas: 1
  selector:
    matchLabels: *labels
  strategy:
    rollingUpdate: {maxSurge: 1, maxUnavailable: 0}
  template:
    metadata:
      labels: *labels
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      terminationGracePeriodSeconds: 75 # the pause below, and a minute for requests in flight
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: server
          image: registry.example.com/lakemill:0.1.0 # replace it with yours
          command: [lakemill, serve, --config, /etc/lakemill/lakemill.yaml, --host, 0.0.0.0, --port, "8000"]
          env:
            - {name: HOME, value: /tmp}
            - {name: USER, value: lakemill} # torch asks for the user's name, and the image need not have this user
            - name: OMP_NUM_THREADS # torch would start a thread for each of the node's cores
              valueFrom:
                resourceFieldRef: {resource: requests.cpu}
          envFrom:
            - secretRef: {name: lakemill-serving}
          ports:
            - {name: http, containerPort: 8000}
          startupProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 3
            failureThreshold: 100
          livenessProbe:
            httpGet: {path: /health, port: http}
            timeoutSeconds: 10
            failureThreshold: 6
          readinessProbe:
            httpGet: {path: /ready, port: http}
            periodSeconds: 5
            timeoutSeconds: 5
          lifecycle:
            preStop:
              exec: {command: [sleep, "5"]} # until the Service has stopped sending requests here
          resources:
            requests: {cpu: "2", memory: 4Gi}
            limits: {memory: 8Gi} # for a GPU, add nvidia.com/gpu: "1"
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: config, mountPath: /etc/lakemill, readOnly: true}
            - {name: scratch, mountPath: /tmp}
      volumes:
        - {name: config, configMap: {name: lakemill-config}}
        - {name: scratch, emptyDir: {}}
---
apiVersion: v1
kind: Service
metadata:
  name: lakemill-serving
  labels: &labels
    app.kubernetes.io/name: lakemill
    app.kubernetes.io/component: serving
spec:
  selector: *labels
  ports:
    - {name: http, port: 8000, targetPort: http}
---
# For sync.url. Until there is a champion the pod is not ready, and the first training run must still reach it.
apiVersion: v1
kind: Service
metadata:
  name: lakemill-preview
  labels: &labels
    app.kubernetes.io/name: lakemill
    app.kubernetes.io/component: serving
spec:
  selector: *labels
  publishNotReadyAddresses: true
  ports:
    - {name: http, port: 8000, targetPort: http}
