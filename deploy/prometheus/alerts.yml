# Add this file to rule_files, and scrape the daemon in a job named jumpd.
# To test a change: promtool test rules alerts.test.yml
groups:
  - name: jumpd
    rules:
      - alert: JumpdDown
        expr: up{job="jumpd"} == 0
        for: 2m
        labels: { severity: critical }
        annotations:
          summary: jumpd on {{ $labels.instance }} does not answer. See its log.

      # From dials and not from the link's state, since a bastion that nobody wants is no fault.
      # Explicit hops are left out: they are often machines that are still booting.
      - alert: JumpdBastionUnreachable
        expr: |
          increase(jumpd_link_dials_total{result="bastion_unreachable", bastion!="dynamic"}[5m]) > 0
          unless on (job, instance, bastion) jumpd_links{state="up"} > 0
          unless on (job, instance, bastion) increase(jumpd_link_dials_total{result="ok"}[5m]) > 0
        for: 2m
        labels: { severity: critical }
        annotations:
          summary: "{{ $labels.bastion }} can't be reached. Run `jumpd doctor --via {{ $labels.bastion }}`."

      - alert: JumpdLoginFailing
        expr: |
          increase(jumpd_link_dials_total{result=~"auth_failed|login_required|host_key_rejected"}[15m]) > 0
          unless on (job, instance, bastion) jumpd_links{state="up"} > 0
        labels: { severity: warning }
        annotations:
          summary: Logging in to {{ $labels.bastion }} failed with {{ $labels.result }}. Run `jumpd status`.

      - alert: JumpdTunnelsCut
        expr: |
          increase(jumpd_bastion_cuts_total{cause=~"bastion_silent|bastion_closed|target_silent|target_reset|resume_failed"}[10m]) > 0
        labels: { severity: warning }
        annotations:
          summary: Tunnels via {{ $labels.bastion }} were cut with {{ $labels.cause }}. Run `jumpd why --failed`.

      # A short hold is what `resume` is for. One that goes on will end in a cut.
      - alert: JumpdTunnelsHeld
        expr: jumpd_bastion_tunnels{state="held"} > 0
        for: 2m
        labels: { severity: warning }
        annotations:
          summary: Tunnels via {{ $labels.bastion }} have been held for 2 minutes. Run `jumpd status`.

      - alert: JumpdFailingClients
        expr: increase(jumpd_tunnels_ended_total{cause=~"overloaded|internal_error"}[10m]) > 0
        labels: { severity: warning }
        annotations:
          summary: jumpd itself ended tunnels with {{ $labels.cause }}. See its log.

      - alert: JumpdLinkSlow
        expr: jumpd_link_rtt_seconds > 1
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: A round trip to {{ $labels.bastion }} has taken over 1 s for 10 minutes.

      - alert: JumpdReloadFailed
        expr: increase(jumpd_config_reloads_total{result="failed"}[15m]) > 0
        labels: { severity: warning }
        annotations:
          summary: jumpd refused a new config and keeps the old one. Run `jumpd check`.
