apiVersion: 1
providers:
  - name: endstop
    type: file
    options: {path: /etc/dashboards}
