apiVersion: 1
providers:
  - name: pdgate
    type: file
    options: {path: /etc/pdgate}
