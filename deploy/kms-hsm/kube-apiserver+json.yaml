# In kubeadm's patches folder, under this name.
- op: add
  path: /spec/containers/0/command/-
  value: --encryption-provider-config=/etc/kubernetes/encryption/encryption-config.yaml
- op: add
  path: /spec/containers/0/volumeMounts/-
  value: {name: encryption-config, mountPath: /etc/kubernetes/encryption, readOnly: true}
- op: add
  path: /spec/containers/0/volumeMounts/-
  value: {name: kms-socket, mountPath: /run/kms-hsm}
- op: add
  path: /spec/volumes/-
  value: {name: encryption-config, hostPath: {path: /etc/kubernetes/encryption, type: Directory}}
- op: add
  path: /spec/volumes/-
  value: {name: kms-socket, hostPath: {path: /run/kms-hsm, type: DirectoryOrCreate}}
