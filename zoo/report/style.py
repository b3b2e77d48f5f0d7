"""The report's stylesheet. Blue, orange and green are from Okabe and Ito's palette for colour-blind readers."""

STYLE = """
:root { color-scheme: light dark; --page: #f5f6f8; --card: #fff; --ink: #1b2129; --soft: #59636f; --rule: #dde1e7;
  --faint: #f1f3f6; --idle: #a3adba; --first: #0072b2; --second: #d55e00; --third: #009e73 }
@media (prefers-color-scheme: dark) {
  :root { --page: #12161b; --card: #1b2129; --ink: #e8ebef; --soft: #a3adba; --rule: #333c48; --faint: #232b35;
    --idle: #66717f; --first: #56b4e9; --second: #e69f00 }
}
* { box-sizing: border-box; margin: 0 }
body { background: var(--page); color: var(--ink); font: 14px/1.45 Inter, system-ui, sans-serif;
  overflow-wrap: anywhere; print-color-adjust: exact }
main { max-width: 1200px; margin: auto; padding: 28px clamp(12px, 3vw, 28px) 40px }
h1 { font-size: clamp(20px, 4vw, 27px); line-height: 1.25; letter-spacing: -.01em }
h2 { font-size: 17px; margin-top: 28px }
header p, .lead, dt, dd, details, .card > code { color: var(--soft) }
code { font: 12px ui-monospace, monospace }
.lead { margin: 2px 0 10px }
.lead code { background: var(--card); color: var(--ink); padding: 2px 5px; border: 1px solid var(--rule) }
.card { background: var(--card); border: 1px solid var(--rule); border-radius: 8px; padding: 12px 14px; min-width: 0;
  break-inside: avoid }
.card > code { display: block; margin-top: 12px }
.warning { margin-top: 12px; padding: 8px 12px; background: var(--card); border-left: 4px solid var(--second) }
.tiles, .charts, .gates { display: grid; gap: 12px }
.tiles { grid-template-columns: repeat(auto-fit, minmax(150px, 1fr)); margin-top: 16px; font-size: 12px }
.big { color: var(--ink); font-size: clamp(18px, 4vw, 24px); font-weight: 650 }
.charts { grid-template-columns: repeat(auto-fit, minmax(min(100%, 340px), 1fr)) }
.charts:has(> :nth-child(4):last-child) { grid-template-columns: repeat(auto-fit, minmax(min(100%, 420px), 1fr)) }
figcaption { font-weight: 600; font-size: 13px }
.plot { display: block; width: calc(100% - 54px); height: 180px; margin: 24px 10px 40px 44px }
.plot, .plot svg { overflow: visible }
.plot text { fill: var(--soft); font-size: 11px }
.grid { stroke: var(--rule) } .axis { stroke: var(--idle) } .band { fill: var(--faint) }
.first { color: var(--first) } .second { color: var(--second) } .third { color: var(--third) }
.plain { color: var(--soft) }
.line { fill: none; stroke: currentColor; stroke-width: 2; stroke-linejoin: round; vector-effect: non-scaling-stroke }
.line.second { stroke-dasharray: 7 2 } .line.third { stroke-dasharray: 2 2 }
.line.plain { stroke-dasharray: 5 4; stroke-width: 1.5 }
.mark { fill: currentColor; stroke: var(--card) } .mark.plain { fill: var(--card); stroke: currentColor }
.bar { stroke: currentColor; stroke-width: 5; opacity: .25; vector-effect: non-scaling-stroke }
.legend { display: grid; gap: 2px; font-size: 12px; color: var(--soft) }
.legend span { padding-left: 29px; text-indent: -29px } .legend b { font-weight: 600 }
.legend svg { vertical-align: -3px; margin-right: 5px }
.lead.after { margin-top: 8px; font-size: 12px } small { color: var(--soft); font-size: 11px }
.network, .stage ol { display: flex; flex-wrap: wrap; align-items: center; justify-content: center }
.network { gap: 14px 10px; align-items: stretch }
.stage { display: flex; flex-direction: column; max-width: 100% }
.stage ol { flex: 1; list-style: none; padding: 0; gap: 8px 0 }
.stage p { margin-top: 8px; padding-top: 3px; border-top: 2px solid var(--rule); text-align: center; font-size: 12px;
  color: var(--soft) }
.stage li { position: relative; display: flex; flex-direction: column; justify-content: center; text-align: center;
  min-width: 48px; min-height: 52px; margin: 0 5px; padding: 4px 6px; border-radius: 6px; font-size: 12px;
  line-height: 1.3 }
.stage li::after { content: ""; position: absolute; left: 100%; top: calc(50% - 4px); margin-left: 3px;
  border: 4px solid transparent; border-left: 5px solid var(--idle); border-right: 0 }
.stage li:last-child::after { margin-left: 8px } .stage:last-child li:last-child::after { content: none }
.fixed { background: var(--faint); border: 1px solid var(--idle) }
.block { background: #cfe6f7; color: #10202c } .k5 { background: #6db6e6 }
.k7, .own { background: #075c91; color: #fff }
.stage .zero { min-width: 0; padding: 4px 2px; border: 1px dashed var(--idle); color: var(--soft) }
.zero span { writing-mode: vertical-rl }
.gates { grid-template-columns: repeat(auto-fill, minmax(min(100%, 205px), 1fr)) }
table { width: 100%; border-collapse: collapse; font-variant-numeric: tabular-nums }
.gates table { margin-top: 6px; font-size: 12px; color: var(--soft) }
.gates th { font-weight: inherit; text-align: left; padding: 0 6px 0 0; width: max-content; min-width: 38px }
.gates td { padding: 1px 0 } .gates td:nth-child(2) { width: 58% }
.gates td:last-child { text-align: right; white-space: nowrap; min-width: 34px }
.gates svg { display: block; width: 100%; height: 22px; background: var(--faint); fill: var(--idle) }
.kept { color: var(--ink); font-weight: 700 } .gates .kept svg { fill: var(--first) }
.scrolls { margin-top: 12px; overflow-x: auto; padding: 4px 14px }
.rows { white-space: nowrap; text-align: right; font-size: 13px }
.rows th { color: var(--soft); font-weight: 500 } .rows td { border-top: 1px solid var(--rule) }
.rows th, .rows td { padding: 5px 0 5px 18px } .rows tr > :first-child { text-align: left; padding-left: 0 }
figure.scrolls { margin: 0; padding: 12px 14px }
.matrix { width: auto; margin: 8px 0; white-space: nowrap; text-align: right; font-size: 12px }
.matrix th { color: var(--soft); font-weight: 500; vertical-align: bottom; max-width: 220px; overflow: hidden;
  text-overflow: ellipsis }
.matrix th, .matrix td { padding: 4px 7px } .matrix td { border: 1px solid var(--rule); min-width: 34px }
.matrix td:nth-last-child(-n + 2) { border: 0; padding-left: 14px }
.answer span { writing-mode: vertical-rl; rotate: 180deg; max-height: 140px; overflow: hidden; text-overflow: ellipsis }
.hit { background: color-mix(in srgb, var(--first) var(--share), transparent); font-weight: 700 }
.miss { background: color-mix(in srgb, var(--second) var(--share), transparent) }
details { margin-top: 24px } details ul { columns: 200px; margin-top: 8px }
"""
