# Add this file to rule_files, and scrape the daemon every 15 s in a job named jumpd.
# To test a change: promtool test rules alerts.test.yml
#
# A restart resets every metric, and a series may then be absent for a scrape or two.
# That is why gauges are read over a window: a restart must not clear an alert.
groups:
  - name: jumpd
    rules:
      - alert: JumpdDown
        expr: up{job="jumpd"} == 0
        for: 2m
        labels: { severity: critical }
        annotations:
          summary: jumpd on {{ $labels.instance }} does not answer. Run `jumpd status`, and see its log.

      # The unit starts a new daemon long before JumpdDown would fire.
      - alert: JumpdCrashed
        expr: max_over_time(jumpd_last_crash_timestamp_seconds[10m]) > time() - 10 * 60
        labels: { severity: critical }
        annotations:
          summary: jumpd on {{ $labels.instance }} crashed or was killed. Run `jumpd why --failed` for the tunnels that it cut, and see its log.

      # The second part drops a bastion as soon as a daemon that answers no longer names it.
      - alert: JumpdBastionUnreachable
        expr: |
          last_over_time(jumpd_bastion_up[3m]) == 0
          unless on (job, instance, bastion) (
            last_over_time(jumpd_links{state="up"}[3m]) unless jumpd_links and on (job, instance) up == 1
          )
        for: 2m
        labels: { severity: critical }
        annotations:
          summary: "{{ $labels.bastion }} can't be reached. Run `jumpd doctor --via {{ $labels.bastion }}`."

      # It begins with a refusal, or with the loss of a link that a person made. jumpd then holds back for
      # fear of a ban, so silence is no sign of a cure: the alert keeps itself going until a login works.
      # Explicit hops are left to JumpdTunnelsFailing, as they are often machines that are still booting.
      - alert: JumpdLoginFailing
        expr: |
          (
            increase(jumpd_link_dials_total{result=~"auth_failed|login_required|host_key_rejected", bastion!="dynamic"}[2m]) > 0
            or jumpd_link_dials_total{result="login_required", bastion!="dynamic"}
              and on (job, instance, bastion) jumpd_links{state="login_required"} > 0
              and on (job, instance, bastion) jumpd_link_dials_total{result="ok"} > 0
            or last_over_time(jumpd_link_dials_total[3m])
              and on (job, instance, bastion, result) ALERTS{alertname="JumpdLoginFailing"}
          )
          unless on (job, instance, bastion) jumpd_links{state="up"} > 0
          unless on (job, instance, bastion) increase(jumpd_link_dials_total{result="ok"}[2m]) > 0
        labels: { severity: warning }
        annotations:
          summary: Logging in to {{ $labels.bastion }} failed with {{ $labels.result }}. Run `jumpd doctor --via {{ $labels.bastion }}`.

      - alert: JumpdListenerRefusing
        expr: increase(jumpd_listener_logins_refused_total[5m]) > 0
        labels: { severity: warning }
        annotations:
          summary: jumpd's SSH listener refused a client's login. Run `jumpd why --failed`.

      # Failures that keep coming, or sparse ones with no success among them.
      # Those of a target that boots within a minute are neither. A client's own timeout may end them first.
      - alert: JumpdTunnelsFailing
        expr: |
          increase(jumpd_tunnels_ended_total{cause=~"bad_request|no_route|denied|bastion_unreachable|auth_failed|login_required|host_key_rejected|forward_prohibited|target_refused|target_unreachable|target_no_banner"}[1m]) > 0
          or label_replace(increase(jumpd_opens_abandoned_total[1m]) > 0, "cause", "client_gone", "", "")
          or increase(jumpd_tunnels_ended_total{cause=~"bad_request|no_route|denied|bastion_unreachable|auth_failed|login_required|host_key_rejected|forward_prohibited|target_refused|target_unreachable|target_no_banner"}[15m]) >= 3
            unless on (job, instance) increase(jumpd_tunnel_open_duration_seconds_count[15m]) > 0
        for: 2m
        labels: { severity: warning }
        annotations:
          summary: Tunnels keep failing to open with {{ $labels.cause }}. Run `jumpd why --failed`.

      - alert: JumpdTunnelsCut
        expr: |
          increase(jumpd_bastion_cuts_total{cause=~"bastion_silent|bastion_closed|target_silent|target_reset|resume_failed|client_gone"}[10m]) > 0
        labels: { severity: warning }
        annotations:
          summary: Tunnels via {{ $labels.bastion }} were cut with {{ $labels.cause }}. Run `jumpd why --failed`.

      # A short hold is what `resume` is for. One that goes on will end in a cut.
      # A new daemon may be scraped before it has heard of its predecessor's tunnels.
      - alert: JumpdTunnelsHeld
        expr: |
          jumpd_bastion_tunnels{state="held"} > 0
          or max_over_time(jumpd_bastion_tunnels{state="held"}[1m]) > 0
            unless on (job, instance) jumpd_start_timestamp_seconds < time() - 1 * 60
        for: 2m
        labels: { severity: warning }
        annotations:
          summary: Tunnels via {{ $labels.bastion }} have been held for 2 minutes. Run `jumpd status`.

      - alert: JumpdFailingClients
        expr: increase(jumpd_tunnels_ended_total{cause=~"overloaded|internal_error"}[10m]) > 0
        labels: { severity: warning }
        annotations:
          summary: jumpd itself ended tunnels with {{ $labels.cause }}. Run `jumpd why --failed`, and see its log.

      - alert: JumpdLinkSlow
        expr: last_over_time(jumpd_link_rtt_seconds[3m]) > 1
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: A round trip to {{ $labels.bastion }} has taken over 1 s for 10 minutes. Run `jumpd status`.

      # Not `jumpd check`, which can't see that a port is taken.
      - alert: JumpdReloadFailed
        expr: last_over_time(jumpd_config_valid[3m]) == 0
        for: 1m
        labels: { severity: warning }
        annotations:
          summary: jumpd can't use the config on disk, and keeps the old one. Run `jumpd reload`, which says why.
