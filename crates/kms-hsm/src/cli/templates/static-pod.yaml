# On each control plane node: /etc/kubernetes/manifests/kms-hsm.yaml
# It reads /var/lib/kms-hsm/keyring.json, and /etc/kms-hsm/azure.json with "cloud": "@CLOUD@".
apiVersion: v1
kind: Pod
metadata:
  name: kms-hsm
  namespace: kube-system
  labels:
    app.kubernetes.io/name: kms-hsm
    app.kubernetes.io/component: plugin
spec:
  # It starts before the apiserver does, so before any pod network.
  hostNetwork: true
  priorityClassName: system-node-critical
  securityContext:
    # Only the socket's owner can connect, and kubeadm's apiserver runs as root.
    runAsUser: 0
    seccompProfile: {type: RuntimeDefault}
  containers:
    - name: plugin
      image: @IMAGE@
      args:
        - plugin
        - --listen-addr=unix:///run/kms-hsm/plugin.sock
        - --keyvault-name=@VAULT@@OTHER_VAULTS@
        - --managed-hsm=@IS_HSM@
        - --keyring=/var/lib/kms-hsm/keyring.json
        - --require-keyring
        - --config-file-path=/etc/kms-hsm/azure.json
      ports:
        - {name: health, containerPort: 8787}
        - {name: metrics, containerPort: 8095}
      livenessProbe:
        httpGet: {path: /healthz, port: health}
        timeoutSeconds: 5
        failureThreshold: 6
      readinessProbe:
        httpGet: {path: /readyz, port: health}
        timeoutSeconds: 25
      resources:
        requests: {cpu: 10m, memory: 32Mi}
      securityContext:
        allowPrivilegeEscalation: false
        readOnlyRootFilesystem: true
        capabilities: {drop: [ALL]}
      # Folders, because a mounted file would not follow its replacement.
      volumeMounts:
        - {name: socket, mountPath: /run/kms-hsm}
        - {name: keyring, mountPath: /var/lib/kms-hsm, readOnly: true}
        - {name: credential, mountPath: /etc/kms-hsm, readOnly: true}
  volumes:
    - {name: socket, hostPath: {path: /run/kms-hsm, type: DirectoryOrCreate}}
    - {name: keyring, hostPath: {path: /var/lib/kms-hsm, type: DirectoryOrCreate}}
    - {name: credential, hostPath: {path: /etc/kms-hsm, type: Directory}}
