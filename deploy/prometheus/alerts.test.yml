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
            exp_annotations: { summary: jumpd on a does not answer. See its log. }

  - name: a bastion that stays unreachable, but not one that is back or is booting
    interval: 1m
    input_series:
      - { series: 'jumpd_link_dials_total{bastion="prod", result="bastion_unreachable"}', values: 0+2x5 }
      - { series: 'jumpd_links{bastion="prod", state="up"}', values: 0x5 }
      - { series: 'jumpd_link_dials_total{bastion="back", result="bastion_unreachable"}', values: 0 2 2 2 2 }
      - { series: 'jumpd_links{bastion="back", state="up"}', values: 0 0 1 1 1 }
      - { series: 'jumpd_link_dials_total{bastion="dynamic", result="bastion_unreachable"}', values: 0+2x5 }
    alert_rule_test:
      - eval_time: 4m
        alertname: JumpdBastionUnreachable
        exp_alerts:
          - exp_labels: { severity: critical, bastion: prod, result: bastion_unreachable }
            exp_annotations: { summary: prod can't be reached. Run `jumpd doctor --via prod`. }

  - name: a refused login, until a link is up
    interval: 1m
    input_series:
      - { series: 'jumpd_link_dials_total{bastion="prod", result="auth_failed"}', values: 0 1 1 1 }
      - { series: 'jumpd_links{bastion="prod", state="up"}', values: 0 0 0 1 }
    alert_rule_test:
      - eval_time: 2m
        alertname: JumpdLoginFailing
        exp_alerts:
          - exp_labels: { severity: warning, bastion: prod, result: auth_failed }
            exp_annotations: { summary: Logging in to prod failed with auth_failed. Run `jumpd status`. }
      - { eval_time: 3m, alertname: JumpdLoginFailing, exp_alerts: [] }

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
            exp_annotations: { summary: jumpd itself ended tunnels with overloaded. See its log. }
      - { eval_time: 13m, alertname: JumpdTunnelsCut, exp_alerts: [] }

  - name: a hold that goes on, but not one that is resumed
    interval: 1m
    input_series:
      - { series: 'jumpd_bastion_tunnels{bastion="prod", state="held"}', values: 0 3 3 3 }
      - { series: 'jumpd_bastion_tunnels{bastion="back", state="held"}', values: 0 3 0 3 }
      - { series: 'jumpd_bastion_tunnels{bastion="back", state="open"}', values: 9x3 }
    alert_rule_test:
      - eval_time: 3m
        alertname: JumpdTunnelsHeld
        exp_alerts:
          - exp_labels: { severity: warning, bastion: prod, state: held }
            exp_annotations: { summary: Tunnels via prod have been held for 2 minutes. Run `jumpd status`. }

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
            exp_annotations: { summary: A round trip to far has taken over 1 s for 10 minutes. }

  - name: a refused config, but not an accepted one
    interval: 1m
    input_series:
      - { series: 'jumpd_config_reloads_total{result="ok"}', values: 0 1 1 1 }
      - { series: 'jumpd_config_reloads_total{result="failed"}', values: 0 0 0 1 }
    alert_rule_test:
      - { eval_time: 2m, alertname: JumpdReloadFailed, exp_alerts: [] }
      - eval_time: 3m
        alertname: JumpdReloadFailed
        exp_alerts:
          - exp_labels: { severity: warning, result: failed }
            exp_annotations: { summary: jumpd refused a new config and keeps the old one. Run `jumpd check`. }
