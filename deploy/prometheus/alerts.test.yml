rule_files: [alerts.yml]
evaluation_interval: 1m

tests:
  - name: a daemon that stays down, but not one that restarts
    interval: 1m
    input_series:
      - { series: 'up{job="jumpd", instance="a"}', values: 1 0 0 0 0 }
      - { series: 'up{job="jumpd", instance="b"}', values: 1 1 1 0 1 }
    alert_rule_test:
      - { eval_time: 2m, alertname: JumpdDown, exp_alerts: [] }
      - eval_time: 3m
        alertname: JumpdDown
        exp_alerts:
          - exp_labels: { severity: critical, job: jumpd, instance: a }
            exp_annotations: { summary: "jumpd on a does not answer. Run `jumpd status`, and see its log." }

  - name: a crash, for 10 minutes, though a restart follows it
    interval: 1m
    input_series:
      - { series: 'jumpd_last_crash_timestamp_seconds{instance="a"}', values: 0x14 890 890 0x10 }
    alert_rule_test:
      - { eval_time: 14m, alertname: JumpdCrashed, exp_alerts: [] }
      - eval_time: 24m
        alertname: JumpdCrashed
        exp_alerts:
          - exp_labels: { severity: critical, instance: a }
            exp_annotations:
              summary: jumpd on a crashed or was killed. Run `jumpd why --failed` for the tunnels that it cut, and see its log.
      - { eval_time: 25m, alertname: JumpdCrashed, exp_alerts: [] }

  - name: a bastion that stays unreachable across a restart, but not one that is back or is no longer named
    interval: 1m
    input_series:
      - { series: up, values: 1 1 1 0 1 1 }
      - { series: 'jumpd_bastion_up{bastion="prod"}', values: 0 0 0 stale _ 0 }
      - { series: 'jumpd_links{bastion="prod", state="up"}', values: 0 0 0 stale 0 0 }
      - { series: 'jumpd_bastion_up{bastion="back"}', values: 0 0 1 stale _ 1 }
      - { series: 'jumpd_links{bastion="back", state="up"}', values: 0 0 0 stale 0 0 }
      - { series: 'jumpd_bastion_up{bastion="gone"}', values: 0 0 stale }
      - { series: 'jumpd_links{bastion="gone", state="up"}', values: 0 0 stale }
    alert_rule_test:
      - { eval_time: 1m, alertname: JumpdBastionUnreachable, exp_alerts: [] }
      - eval_time: 2m
        alertname: JumpdBastionUnreachable
        exp_alerts: &unreachable
          - exp_labels: { severity: critical, bastion: prod }
            exp_annotations: { summary: prod can't be reached. Run `jumpd doctor --via prod`. }
      - { eval_time: 3m, alertname: JumpdBastionUnreachable, exp_alerts: *unreachable }
      - { eval_time: 4m, alertname: JumpdBastionUnreachable, exp_alerts: *unreachable }

  - name: a refused login, across a restart and until one works, and not again when that link closes
    interval: 1m
    input_series:
      - { series: 'jumpd_link_dials_total{bastion="prod", result="auth_failed"}', values: 0 1 1 stale 0x30 }
      - { series: 'jumpd_link_dials_total{bastion="prod", result="ok"}', values: 0 0 0 stale 0x20 1x9 }
      - { series: 'jumpd_links{bastion="prod", state="up"}', values: 0 0 0 stale 0x20 1 0x8 }
      - { series: 'jumpd_link_dials_total{bastion="dynamic", result="auth_failed"}', values: 0+1x30 }
    alert_rule_test:
      - eval_time: 24m
        alertname: JumpdLoginFailing
        exp_alerts:
          - exp_labels: { severity: warning, bastion: prod, result: auth_failed }
            exp_annotations: { summary: Logging in to prod failed with auth_failed. Run `jumpd doctor --via prod`. }
      - { eval_time: 25m, alertname: JumpdLoginFailing, exp_alerts: [] }
      - { eval_time: 30m, alertname: JumpdLoginFailing, exp_alerts: [] }

  - name: a lost link that needs a person, but not a bastion that only `doctor` has tried
    interval: 1m
    input_series:
      - { series: 'jumpd_link_dials_total{bastion="prod", result="login_required"}', values: 0x3 }
      - { series: 'jumpd_link_dials_total{bastion="prod", result="ok"}', values: 1x3 }
      - { series: 'jumpd_links{bastion="prod", state="login_required"}', values: 0 0 1 1 }
      - { series: 'jumpd_link_dials_total{bastion="tried", result="login_required"}', values: 0x3 }
      - { series: 'jumpd_link_dials_total{bastion="tried", result="ok"}', values: 0x3 }
      - { series: 'jumpd_links{bastion="tried", state="login_required"}', values: 0 0 1 1 }
    alert_rule_test:
      - eval_time: 3m
        alertname: JumpdLoginFailing
        exp_alerts:
          - exp_labels: { severity: warning, bastion: prod, result: login_required }
            exp_annotations: { summary: Logging in to prod failed with login_required. Run `jumpd doctor --via prod`. }

  - name: a login that the listener refused, for 5 minutes, though a restart follows it
    interval: 1m
    input_series:
      - { series: jumpd_listener_logins_refused_total, values: 0 1 0x6 }
    alert_rule_test:
      - eval_time: 4m
        alertname: JumpdListenerRefusing
        exp_alerts:
          - exp_labels: { severity: warning }
            exp_annotations: { summary: jumpd's SSH listener refused a client's login. Run `jumpd why --failed`. }
      - { eval_time: 7m, alertname: JumpdListenerRefusing, exp_alerts: [] }

  - name: tunnels that fail for 150 s, but not those to a target that boots
    interval: 15s
    input_series:
      - { series: 'jumpd_tunnels_ended_total{cause="target_unreachable"}', values: 0x2 1+1x9 10x20 }
      - { series: 'jumpd_tunnels_ended_total{cause="target_refused"}', values: 0x2 5+5x3 20x26 }
      - { series: jumpd_tunnel_open_duration_seconds_count, values: 0+1x33 }
    alert_rule_test:
      - eval_time: 3m
        alertname: JumpdTunnelsFailing
        exp_alerts: &failing
          - exp_labels: { severity: warning, cause: target_unreachable }
            exp_annotations: { summary: Tunnels keep failing to open with target_unreachable. Run `jumpd why --failed`. }
      - { eval_time: 5m, alertname: JumpdTunnelsFailing, exp_alerts: [] }

  - name: clients whose own timeout ends their opens for 150 s, and then an open tunnel on a silent link
    interval: 15s
    input_series:
      - { series: jumpd_opens_abandoned_total, values: 0x2 1+1x9 10x20 }
      - { series: 'jumpd_bastion_cuts_total{bastion="prod", cause="client_gone"}', values: 0x16 1x16 }
    alert_rule_test:
      - eval_time: 3m
        alertname: JumpdTunnelsFailing
        exp_alerts:
          - exp_labels: { severity: warning, cause: client_gone }
            exp_annotations: { summary: Tunnels keep failing to open with client_gone. Run `jumpd why --failed`. }
      - eval_time: 5m
        alertname: JumpdTunnelsCut
        exp_alerts:
          - exp_labels: { severity: warning, bastion: prod, cause: client_gone }
            exp_annotations: { summary: Tunnels via prod were cut with client_gone. Run `jumpd why --failed`. }

  - name: a tunnel that fails every 4 minutes, until one opens
    interval: 1m
    input_series:
      - { series: 'jumpd_tunnels_ended_total{cause="target_unreachable"}', values: 0 1x3 2x3 3x3 4x3 }
      - { series: jumpd_tunnel_open_duration_seconds_count, values: 0x15 1 }
    alert_rule_test:
      - { eval_time: 8m, alertname: JumpdTunnelsFailing, exp_alerts: [] }
      - { eval_time: 15m, alertname: JumpdTunnelsFailing, exp_alerts: *failing }
      - { eval_time: 16m, alertname: JumpdTunnelsFailing, exp_alerts: [] }

  - name: cuts and jumpd's own faults, but not ordinary ends, a closed port or `jumpd close`
    interval: 1m
    input_series:
      - { series: 'jumpd_bastion_cuts_total{bastion="prod", cause="bastion_silent"}', values: 0 1x15 }
      - { series: 'jumpd_bastion_cuts_total{bastion="prod", cause="closed"}', values: 0 1x15 }
      - { series: 'jumpd_tunnels_ended_total{cause="overloaded"}', values: 0 1x15 }
      - { series: 'jumpd_tunnels_ended_total{cause="finished"}', values: 0+9x15 }
      - { series: 'jumpd_tunnels_ended_total{cause="target_refused"}', values: 0+9x15 }
    alert_rule_test:
      - eval_time: 2m
        alertname: JumpdTunnelsCut
        exp_alerts:
          - exp_labels: { severity: warning, bastion: prod, cause: bastion_silent }
            exp_annotations: { summary: Tunnels via prod were cut with bastion_silent. Run `jumpd why --failed`. }
      - eval_time: 2m
        alertname: JumpdFailingClients
        exp_alerts:
          - exp_labels: { severity: warning, cause: overloaded }
            exp_annotations: { summary: "jumpd itself ended tunnels with overloaded. Run `jumpd why --failed`, and see its log." }
      - { eval_time: 13m, alertname: JumpdTunnelsCut, exp_alerts: [] }

  - name: a hold that goes on across a restart, but not one that is resumed
    interval: 30s
    input_series:
      - { series: jumpd_start_timestamp_seconds, values: -999x7 230 }
      - { series: 'jumpd_bastion_tunnels{bastion="prod", state="held"}', values: 0 0 3x5 0 }
      - { series: 'jumpd_bastion_tunnels{bastion="back", state="held"}', values: 0 0 3 3 0 3x3 }
      - { series: 'jumpd_bastion_tunnels{bastion="back", state="open"}', values: 9x8 }
    alert_rule_test:
      - eval_time: 3m
        alertname: JumpdTunnelsHeld
        exp_alerts: &held
          - exp_labels: { severity: warning, bastion: prod, state: held }
            exp_annotations: { summary: Tunnels via prod have been held for 2 minutes. Run `jumpd status`. }
      - { eval_time: 4m, alertname: JumpdTunnelsHeld, exp_alerts: *held }

  - name: a link that stays slow, but not a spike
    interval: 1m
    input_series:
      - { series: 'jumpd_link_rtt_seconds{bastion="far"}', values: 2x12 }
      - { series: 'jumpd_link_rtt_seconds{bastion="near"}', values: 0.1x8 3x4 }
    alert_rule_test:
      - eval_time: 11m
        alertname: JumpdLinkSlow
        exp_alerts:
          - exp_labels: { severity: warning, bastion: far }
            exp_annotations: { summary: A round trip to far has taken over 1 s for 10 minutes. Run `jumpd status`. }

  - name: a bad config for as long as it is bad, but not a typo that is mended at once
    interval: 1m
    input_series:
      - { series: jumpd_config_valid, values: 1 0 1 0x30 1 }
    alert_rule_test:
      - { eval_time: 1m, alertname: JumpdReloadFailed, exp_alerts: [] }
      - eval_time: 33m
        alertname: JumpdReloadFailed
        exp_alerts:
          - exp_labels: { severity: warning }
            exp_annotations:
              summary: jumpd can't use the config on disk, and keeps the old one. Run `jumpd reload`, which says why.
      - { eval_time: 34m, alertname: JumpdReloadFailed, exp_alerts: [] }
