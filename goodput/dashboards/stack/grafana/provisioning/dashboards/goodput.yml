apiVersion: 1
providers:
  - name: goodput
    folder: goodput
    type: file
    options:
      path: /etc/grafana/goodput
